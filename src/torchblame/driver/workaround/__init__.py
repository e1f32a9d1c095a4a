"""Internal. From proven causes to code that the user can put at the top of their program."""
