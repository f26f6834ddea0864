"""Turns results into tables and a plot. Nothing else formats a number."""
