"""From a user's call to launches: read options and tensors, find the plan, guard, and run."""
