"""Checks Dynamo's own work, by running the original Python on copies of what it can reach, behind a fence."""
