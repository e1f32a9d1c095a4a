"""Internal. What an error says beyond its type and its first line."""
