"""Does the same work with other libraries. None of them is imported until it is used."""
