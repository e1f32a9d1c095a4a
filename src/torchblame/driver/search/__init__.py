"""Internal. Finds the few decisions that matter among many. Knows no compiler and prints nothing."""
