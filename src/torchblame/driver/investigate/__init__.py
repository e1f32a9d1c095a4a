"""Internal. The questions that lead from a failure to its cause, and the order in which they are asked."""
