"""Passes over the IR: `expand` macros, `resolve` leaves, `simplify`, and assemble `bytecode`."""
