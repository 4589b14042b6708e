"""Comparing two backends or contexts, and finding the node where they part.

`comparison` judges the outputs. `search` then checks each node alone through `survey`, and
confirms what it finds through `cuts`. `splicing` finds the faults that show in no node alone.
"""

from hal.tools.compare.comparison import compare
from hal.tools.compare.results import Comparison, Divergence, Reproduction

__all__ = ["Comparison", "Divergence", "Reproduction", "compare"]
