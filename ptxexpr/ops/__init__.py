"""Define each operator once, over an abstract machine that every back end implements."""
