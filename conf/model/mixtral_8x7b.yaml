# Mixtral 8x7B: 46.7B parameters, of which 12.9B are active.
kind: builtin
family: mixtral
layers: 32
hidden: 4096
heads: 32
kv_heads: 8
vocab: 32000
experts: 8
experts_per_token: 2
expert_mlp: 14336
tie_embeddings: false
rope_theta: 1000000
router_loss: 0.02
suggests:
  data.seq_len: 4096
  optim.lr: 3.0e-4
  optim.warmup_fraction: auto
