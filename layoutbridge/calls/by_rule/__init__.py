"""Prepare a new shape in a few microseconds, where a rule decides its route."""
