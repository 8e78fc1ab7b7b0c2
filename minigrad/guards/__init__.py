"""Finding the Python state that a function reads as it runs, and telling later whether that has changed."""
