"""Running requests at once, and joining them into batches."""
