"""The operators, each defined once over an abstract machine that every back end implements."""
