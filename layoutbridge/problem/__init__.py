"""A call, checked and reduced to what decides its plan."""
