# Direct preference optimization, on pairs. The reference is the run's first weights.
kind: dpo
beta: 0.1
sft_weight: 0.0
