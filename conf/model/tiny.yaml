# A byte-level Llama that learns the sample text in half a minute on two CPU cores.
kind: builtin
family: llama
layers: 4
hidden: 96
heads: 4
vocab: 256
suggests:
  data.seq_len: 128
  optim.lr: 3.0e-3
  muon: {optim.lr: 2.0e-2} # AdamW's rate moves narrow matrices too little in so short a run
