"""Internal. Shows a diagnosis, and the progress towards it, to a person."""
