"""Passes over the IR: `resolve` names, `simplify`, and assemble `bytecode`."""
