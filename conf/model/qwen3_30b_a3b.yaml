# Qwen3-30B-A3B: 30.5B parameters, of which 3.3B are active.
kind: builtin
family: qwen3_moe
layers: 48
hidden: 2048
heads: 32
kv_heads: 4
head_dim: 128
vocab: 151936
experts: 128
experts_per_token: 8
expert_mlp: 768
tie_embeddings: false
rope_theta: 1000000
norm_eps: 1.0e-6
suggests:
  data.seq_len: 4096
  optim.lr: 3.0e-4
  optim.warmup_fraction: auto
