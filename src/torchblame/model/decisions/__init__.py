"""What the compiler chooses to do, and the plans that switch some of it off."""
