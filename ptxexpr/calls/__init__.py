"""One call: formulas bound to data, and the passes over the rows that it takes."""
