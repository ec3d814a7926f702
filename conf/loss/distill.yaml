# The divergence from a teacher's most likely tokens.
kind: distill
teacher: null # a hub name or a folder
top_k: 64
