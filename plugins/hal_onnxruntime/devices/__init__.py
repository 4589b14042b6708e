"""Running on any provider but the CPU's own.

`settings` translates the options, `rewriting` adds guards and, through
`half`, fp16, and `opening` hands the graph to the driver and reports what became of it.
"""
