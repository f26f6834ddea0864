"""Holds the scenarios, which check each result and yield raw numbers. `suite` lists them."""
