"""Answers prompts through the pipeline, during training and for `stagewise generate`."""
