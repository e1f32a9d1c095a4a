"""Eager runs that show what rounding can do to a call: in float64, with close calls flipped, and with noise."""
