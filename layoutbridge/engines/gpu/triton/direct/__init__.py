"""Products that reuse little, and sums."""
