"""Our own kernels. Importing one imports its compiler, so only backends do, and only on use."""
