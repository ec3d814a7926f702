# Muon for the layers' matrices, and AdamW for token tables, routers and vectors, at one rate.
kind: muon
momentum: 0.95
betas: [0.9, 0.95]
eps: 1.0e-8
weight_decay: 0.1
