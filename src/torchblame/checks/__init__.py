"""Internal. Holds what the compiler promised against what really happened."""
