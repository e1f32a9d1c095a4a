"""Writes down a graph of Dynamo's, its inputs and the settings in force, as the parts of a program."""
