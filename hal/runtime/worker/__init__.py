"""Running a driver in another process, under any interpreter.

`process` is the host's end and `loop` the worker's. They talk through a `channel`.
"""
