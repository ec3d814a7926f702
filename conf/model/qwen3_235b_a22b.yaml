# Qwen3-235B-A22B: 235B parameters, of which 22B are active.
kind: builtin
family: qwen3_moe
layers: 94
hidden: 4096
heads: 64
kv_heads: 4
head_dim: 128
vocab: 151936
experts: 128
experts_per_token: 8
expert_mlp: 1536
tie_embeddings: false
rope_theta: 1000000
norm_eps: 1.0e-6
suggests:
  data.seq_len: 4096
  optim.lr: 1.5e-4
  optim.warmup_fraction: auto
