# Llama 3: 8.0B parameters.
kind: builtin
family: llama
layers: 32
hidden: 4096
heads: 32
kv_heads: 8
mlp: 14336
vocab: 128256
tie_embeddings: false
rope_theta: 500000
suggests:
  data.seq_len: 8192
  optim.lr: 3.0e-4
  optim.warmup_fraction: auto
