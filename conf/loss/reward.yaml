# A reward model, on pairs: a score head takes the place of the vocabulary's.
kind: reward
