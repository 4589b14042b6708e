"""The cases. Each group is a module with a function `cases(backend)`."""
