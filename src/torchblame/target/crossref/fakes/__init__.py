"""Describes ops and their calls, and runs their real and fake kernels."""
