"""Starts and watches the processes of a probe, and leaves none behind."""
