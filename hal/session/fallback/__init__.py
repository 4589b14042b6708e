"""Running on a second backend the nodes that the chosen one can't.

`splitting` finds those nodes, has `partition` group all of them into pieces, and writes each
piece as a model. All that is cached. `splitter` opens the pieces and runs them in turn.
"""
