"""Passes over the IR. `pipeline` runs them in order, from parsed formulas to bytecode."""
