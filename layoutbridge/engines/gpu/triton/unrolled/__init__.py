"""A chain of small contractions along a long batch, with each thread doing one whole chain."""
