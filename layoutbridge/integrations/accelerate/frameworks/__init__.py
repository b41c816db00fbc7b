"""For each framework: its hooks, what it does behind each call, and when it must be left alone."""
