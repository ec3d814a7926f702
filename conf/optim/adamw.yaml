# Only the weights of linear maps, experts and embeddings decay.
kind: adamw
betas: [0.9, 0.95]
eps: 1.0e-8
weight_decay: 0.1
