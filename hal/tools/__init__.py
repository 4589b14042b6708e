"""Jobs that are built on sessions: comparing, benchmarking and running folders."""
