"""Internal. Shrinks a failing call, or a failing script, to a small script that fails for the same reason."""
