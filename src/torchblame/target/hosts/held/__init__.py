"""The held call: the job stops where it goes wrong, and the probes run in its own process or in forks of it."""
