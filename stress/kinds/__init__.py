"""The kinds of case: the module with the function of each name, and how often it is drawn."""

KINDS = {
    "matmul": ("products", 14),
    "einsum": ("products", 12),
    "tensordot": ("products", 2),
    "planned": ("products", 3),
    "cached": ("products", 24),
    "narrow": ("narrow", 1),
    "elementwise": ("combinations", 7),
    "conversion": ("conversions", 9),
    "overlap": ("overlaps", 8),
    "descriptor": ("descriptors", 12),
    "producer": ("producers", 4),
    "subscripts": ("strings", 7),
    "allocation": ("allocations", 0.3),
}
