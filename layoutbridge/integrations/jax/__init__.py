"""Products under JAX's transformations."""
