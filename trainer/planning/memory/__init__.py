"""What a rank and its host hold."""
