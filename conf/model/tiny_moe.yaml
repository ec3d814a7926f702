# A byte-level mixture of experts that learns the sample text on two CPU cores.
kind: builtin
family: qwen3_moe
layers: 4
hidden: 96
heads: 4
vocab: 256
experts: 8
experts_per_token: 2
expert_mlp: 128
router_loss: 0.01
suggests:
  data.seq_len: 128
  optim.lr: 3.0e-3
  muon: {optim.lr: 2.0e-2} # AdamW's rate moves narrow matrices too little in so short a run
