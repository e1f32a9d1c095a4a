"""Internal. The process that asks the questions, starts the probes and writes the results. It imports no torch."""
