"""Turns results into tables and plots. Nothing else formats a number."""
