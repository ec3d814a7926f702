"""One file for each native family. A new file here is found by its name."""
