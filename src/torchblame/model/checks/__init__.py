"""The options and the findings of the comparison with eager and of the cross-check of fake kernels."""
