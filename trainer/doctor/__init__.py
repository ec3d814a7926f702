"""`stagewise doctor`: checks and measures the devices and links that a job would use."""
