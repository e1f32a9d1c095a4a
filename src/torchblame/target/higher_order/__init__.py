"""Ops that take functions, such as `scan`, and the graphs that Dynamo traces from those functions."""
