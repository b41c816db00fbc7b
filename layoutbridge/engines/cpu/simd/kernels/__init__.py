"""The code of the kernels. Their inner loops are explicit vectors."""
