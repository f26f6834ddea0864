"""Parse and print formulas as text."""
