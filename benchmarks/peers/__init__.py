"""The same work as other libraries do it. None of them is imported until it is used."""
