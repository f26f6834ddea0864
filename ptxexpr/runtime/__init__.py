"""The interface between a call and a back end."""
