"""A job from its checks to its last step: preflight, one rank's life, the loop and `verify`."""
