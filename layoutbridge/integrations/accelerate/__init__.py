"""Take over a framework's own products where that is faster, in a program that never calls us."""

from layoutbridge.integrations.accelerate.session import accelerate

__all__ = ["accelerate"]
