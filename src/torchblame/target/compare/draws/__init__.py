"""Checks compiled code that draws its own random numbers, which no single eager run can repeat."""
