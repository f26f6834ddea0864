"""Formulas as text: the lexer, the parser and the printer."""
