"""A tiled product together with the elementwise products before it and the sum after it."""
