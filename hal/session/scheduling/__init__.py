"""`Session.submit` and `Session.map`: running requests at once, and joining them into batches."""
