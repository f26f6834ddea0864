"""The CPU back end: the bytecode, run over blocks of rows by a Numba kernel."""
