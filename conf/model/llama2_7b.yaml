# Llama 2: 6.7B parameters.
kind: builtin
family: llama
layers: 32
hidden: 4096
heads: 32
mlp: 11008
vocab: 32000
tie_embeddings: false
rope_theta: 10000
suggests:
  data.seq_len: 4096
  optim.lr: 3.0e-4
  optim.warmup_fraction: auto
