"""Internal. Compiled autograd: its decisions, and what ties its graph back to the forward."""
