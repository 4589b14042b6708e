"""Running on a second backend the nodes that the chosen one can't.

`survey` finds those nodes, `partition` groups all of them into pieces, and `splitting` writes each
piece as a model. All that is cached. `splitter` opens the pieces and runs them in turn.
"""
