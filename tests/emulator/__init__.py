"""A GPU on the host, so that the emitted PTX and the whole runtime are tested without one."""
