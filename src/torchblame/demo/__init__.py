"""Internal. The script that `torchblame demo` diagnoses."""
