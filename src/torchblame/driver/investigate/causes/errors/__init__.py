"""Internal. The questions that start from what the error itself says."""
