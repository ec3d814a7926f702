"""Under `model.compile`, fused kernels stand in for the norms and gates of the library's layers."""
