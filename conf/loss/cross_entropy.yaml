# The mean over the supervised tokens of the label's negative log-probability.
kind: cross_entropy
