"""The attention half of a native layer, and the kernels that it shares with other backends."""
