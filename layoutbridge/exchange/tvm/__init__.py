"""TVM as a producer and as a consumer of tensors."""
