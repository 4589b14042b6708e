"""This process and its machine: CPU topology, fork, and other interpreters."""
