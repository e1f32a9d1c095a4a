"""Where can the failure be made again, and is it the compiler's? Start at `questions`."""
