"""Passes over the IR: `expand` macros, `resolve`, `differentiate`, `simplify`, `bytecode`."""
