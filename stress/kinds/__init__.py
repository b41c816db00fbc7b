"""The kinds of case: the module with the function of each name, and how often it is drawn."""

KINDS = {
    "matmul": ("products", 14),
    "einsum": ("products", 12),
    "tensordot": ("products", 2),
    "planned": ("products", 3),
    "cached": ("products", 24),
    "sliced": ("products", 3),
    "ragged": ("groups", 4),
    "listed": ("groups", 1),
    "symmetric": ("groups", 3),
    "narrow": ("narrow", 1),
    "elementwise": ("combinations", 7),
    "conversion": ("conversions", 9),
    "overlap": ("overlaps", 8),
    "descriptor": ("descriptors", 12),
    "producer": ("producers", 4),
    "subscripts": ("strings", 7),
    "allocation": ("allocations", 0.3),
    "framework_rules": ("rules", 6),
    "edge": ("rules", 1),
    "long_sum": ("rules", 0.3),
    "network": ("rules", 1),
    "derivative": ("transforms", 2),
    "traced": ("transforms", 1),
    "changed": ("promises", 2),
    "reported": ("promises", 2),
    "foreigner": ("promises", 2),
    "busy_stream": ("queues", 2),
    "captured": ("queues", 0.5),
    "interrupted": ("upsets", 0.03),
    "unbuildable": ("upsets", 0.02),
}
LEFT_OUT = {"cpu": {"busy_stream", "captured"}, "cuda": {"symmetric"}}
# These change what all threads of a process share, so no other case runs meanwhile.
# Dask's blocks, in "edge", enter the traces of every thread.
ALONE = {"derivative", "traced", "captured", "changed", "edge"}
# These have only a few kernels among them, and may always wait for a compiler.
FEW_KERNELS = {"allocation", "edge", "long_sum", "changed", "busy_stream", "captured"}
