"""Internal. The only code that touches torch's private API. Start at `hooks`."""
