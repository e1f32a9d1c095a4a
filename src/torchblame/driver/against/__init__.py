"""Internal. Runs a fault's repro under other torches."""
