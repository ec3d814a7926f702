"""The cache of tokenized data."""
