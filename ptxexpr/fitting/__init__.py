"""Levenberg-Marquardt, for a whole population at once."""
