"""The caller's data, checked and bound to a formula's names."""
