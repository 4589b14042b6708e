"""Finding the quickest way to run a model within an accuracy budget, and using it later.

`tuner` is the entry, and `search` tries candidates, each in a `trial` process. What wins is an
`entry` of a `tuned_file` or is `embedded` in the model, and `selection` picks one at load.
"""
