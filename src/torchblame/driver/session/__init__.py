"""One diagnosis from start to end. This is what every front calls."""
