"""``precision="split"``: float32 products from pairs of float16 pieces."""
