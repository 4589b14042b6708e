"""Finding the quickest way to run a model within an accuracy budget, and using it later.

`api` is the way in, and `tuner` does the job for one model. `search` and `recipes` send candidates
into a `tournament`, whose `arena` times each in a `trial` process and judges it by the `budget`.
The winner becomes an `entry` of a `tuned_file`, which `embedding` can put in the model, and
`selection` picks an entry at load.
"""
