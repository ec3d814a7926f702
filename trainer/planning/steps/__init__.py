"""Steps of examples: samples of them, the rule that cuts them, and what they cost."""
