# Group relative policy optimization, on rollouts with rewards.
kind: grpo
clip: [0.2, 0.2]
