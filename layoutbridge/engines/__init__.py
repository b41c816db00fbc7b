"""What can run a step: one folder for each engine, with its planning, costs and code."""
