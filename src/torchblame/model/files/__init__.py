"""The undo log, which the job's processes write and the driver reads."""
