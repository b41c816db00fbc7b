"""Fills by the driver's memset."""
