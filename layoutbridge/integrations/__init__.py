"""Glue for tensors that are more than memory: differentiated, traced or distributed ones."""
