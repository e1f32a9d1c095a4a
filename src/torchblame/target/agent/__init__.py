"""Follows a probe's spec inside the user's process, and reports what happens. Start at `start`."""
