"""Internal. Plain data that every other layer shares. Imports no torch."""
