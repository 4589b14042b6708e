"""Running on any provider but the CPU's own.

`settings` translates the options, `rewriting` prepares the graph with the help of `guards` and
`half`, and `opening` hands it to the driver and reports what became of it.
"""
