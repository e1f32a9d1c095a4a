"""Internal. The only code that touches torch's private API: one file for each kind of decision."""
