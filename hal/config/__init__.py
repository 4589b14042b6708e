"""What a caller can ask for, the backends that declare further options, and the report on each."""
