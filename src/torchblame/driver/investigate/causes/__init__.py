"""Which decision does a failing run need? Start at `questions`."""
