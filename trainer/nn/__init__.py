"""The torch modules that compute the blocks of `trainer.models`."""
