"""Reaching a backend's driver, in this process (`local`) or in a worker (`remote`)."""
