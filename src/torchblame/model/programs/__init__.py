"""Internal. Programs as Python text: writing one as a script, and taking the set-up out of the user's script."""
