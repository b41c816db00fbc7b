"""Types, layouts and integers as plain values."""
