"""Whether training reaches what it should."""
