"""Internal. Runs the workload under a plan, and keeps the record of having done so."""
