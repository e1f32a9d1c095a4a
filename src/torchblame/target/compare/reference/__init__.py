"""What it takes to run a compiled call again: on copies, eagerly, or in float64, unseen by the program."""
