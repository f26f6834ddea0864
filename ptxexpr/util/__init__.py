"""Small tools that know nothing of formulas."""
