# One option per decision. Keys that no option sets have the defaults of trainer/config/schema.py.
defaults:
  - _self_
  - model: tiny
  - mesh: auto
  - schedule: auto
  - partition: profile
  - memory: auto
  - data: sample
  - loss: cross_entropy
  - optim: adamw
  - hardware: auto
  - launcher: local
  - experiment@_global_: null
  # Stagewise reports a sweep's progress itself, and keeps each job's output in its run folder.
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none
