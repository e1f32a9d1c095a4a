"""From a job's account of its time to the causes that cost it most."""
