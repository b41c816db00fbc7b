"""Products of many matrices of different sizes: ragged, gathered and listed."""
