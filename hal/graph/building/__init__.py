"""Making nodes and putting them into graphs, with shape inference and constant folding."""
