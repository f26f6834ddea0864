"""Lays out what the losses need to know of the targets: a row of float64 for each target."""

(
    WEIGHT_SUM,
    MEAN,  # rounded
    RESIDUE,  # the weighted sum of the values less that mean
    VARIATION,  # their weighted sum of squares about the exact mean
    SQUARES,  # their weighted sum of squares about 0
    NUM_STATISTICS,
) = range(6)
