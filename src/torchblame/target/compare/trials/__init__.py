"""Eager runs that show what rounding can do to a call: in float64, with close calls flipped, and with noise.

Fused attention has no float64 kernel and hides its dropout mask. torchblame reads the mask by calling the kernel
again from the same random state on unit values, and gives it to the plain formula. That takes one call for each head
width of keys, and memory for the whole attention matrix. Nested tensors get no such reference.
"""
