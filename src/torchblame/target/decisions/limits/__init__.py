"""Internal. Limits of torch's design that a program can run into without an error that says so."""
