"""Internal. Runs probes on a Ray cluster."""
