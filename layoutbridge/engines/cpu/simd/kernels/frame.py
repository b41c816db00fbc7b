"""The words that the kernels, the loop over blocks and the backend share."""

# Words in one row of a table.
ENTRY = 4

# A frame tells a kernel what changes between calls: whether this is the first and the last block
# of k, where partial sums live, how far c lies from out, and the scalars, of two words each.
FIRST, LAST, PARTIAL, C_SHIFT, ALPHA, BETA, FRAME_WORDS = 0, 1, 2, 3, 4, 6, 8
