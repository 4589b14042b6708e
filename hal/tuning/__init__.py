"""Finding the quickest way to run a model within an accuracy budget, and using it later.

`tuner` is the way in, and `lineup` says which backends take part. `search`, `recipes` and
`combinations` send candidates into a `tournament`, whose `arena` times and judges each in a `trial`
process. The winner becomes an `entry` of a `tuned_file`, which `embedding` can put in the model,
and `selection` picks an entry at load.
"""
