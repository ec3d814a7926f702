"""What a GPU would do, worked out without one."""
