"""Internal. The code that runs in the user's process, which is the only code that touches torch."""
