# Python's own documentation topics, which need no download. Set `path` for your data.
path: null
dataset: null
format: auto
field: null
eval_path: null
