# Preferences by the answers' mean log-probabilities, with no reference.
kind: simpo
beta: 2.0
margin: 0.5
