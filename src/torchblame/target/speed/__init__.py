"""Keeps an account of the job's time, from inside its process."""
