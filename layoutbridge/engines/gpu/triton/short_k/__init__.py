"""Short sums into a large result."""
