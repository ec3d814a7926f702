"""Each block states the parameters, sharding, work and memory of one module of `trainer.nn`."""
