# GPT-3: 175B parameters, with dense attention in every layer.
kind: builtin
family: gpt2
layers: 96
hidden: 12288
heads: 96
vocab: 50257
tie_embeddings: true
dropout: 0.1
init_std: 0.006
suggests:
  data.seq_len: 2048
  optim.lr: 6.0e-5
  optim.warmup_fraction: auto
