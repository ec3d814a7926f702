"""Takes over the functions by which a model mixes tokens, so that they follow documents."""
