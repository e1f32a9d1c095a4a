"""Where a job's time went, and what it could have saved."""
