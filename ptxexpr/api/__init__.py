"""The public functions and classes, which check their arguments and wait for results."""
