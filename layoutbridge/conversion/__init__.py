"""``lb.convert``: share a tensor with another framework, or copy it there."""
