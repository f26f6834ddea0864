"""What is summed over the rows, and how the sums become scores."""
