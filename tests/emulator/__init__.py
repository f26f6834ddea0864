"""A GPU made of NumPy, so that the emitted PTX and the whole runtime are tested without one."""
