# Your own function of an example's log-probabilities: see docs/post-training.md.
kind: custom
_target_: null # module.function
args: {}
columns: []
