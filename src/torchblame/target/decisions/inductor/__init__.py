"""The decisions of Inductor."""
