"""What the comparison with eager and the cross-check of fake kernels are told, and what they find."""
