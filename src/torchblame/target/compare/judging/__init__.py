"""Tells a wrong result from rounding and from chance."""
