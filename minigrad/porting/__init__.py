"""Errors that answer a habit from another framework with the line to write."""
