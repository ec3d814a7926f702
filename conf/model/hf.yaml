# A Hugging Face model. Its shape, weights and tokenizer come from `pretrained`.
# With `config` in its place the weights are random, and the suggestions are those of pre-training.
kind: hf
pretrained: null # a hub name or a folder
suggests:
  data.seq_len: 512
  optim.lr: 2.0e-5 # ten times this under LoRA
