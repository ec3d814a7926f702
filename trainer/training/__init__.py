"""A job from its checks to its last step: preflight, one rank's session, the loop and `verify`."""
