"""Run a contraction in slices, so that it needs less scratch memory or can report progress."""
