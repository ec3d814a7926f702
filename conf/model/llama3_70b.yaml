# Llama 3: 70.6B parameters.
kind: builtin
family: llama
layers: 80
hidden: 8192
heads: 64
kv_heads: 8
mlp: 28672
vocab: 128256
tie_embeddings: false
rope_theta: 500000
suggests:
  data.seq_len: 8192
  optim.lr: 1.5e-4
  optim.warmup_fraction: auto
