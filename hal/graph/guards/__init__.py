"""Adding run-time checks to a graph, for bad indices, NaN and integer overflow."""
