"""Holds the numbers that steer a search. `python -m benchmarks.recovery` measures their effect."""

from dataclasses import dataclass


@dataclass
class Policy:
    # Those in pairs are for the CPU and for a GPU.
    rows: tuple[int, int] = 128, 256  # of the first sample
    max_rows: tuple[int, int] = 2048, 4096  # of a sample
    judged_rows: tuple[int, int] = 16384, 262144  # on which the final constants are fitted
    children: tuple[int, int] = 1000, 12000  # in a generation
    fitted: tuple[int, int] = 120, 3000  # of those
    kept: tuple[int, int] = 8, 24  # trees of each size
    iterations: int = 6  # of a child's fit

    parsimony: float = 0.02  # the misfit that a node must gain
    tournament: int = 4
    patience: int = 5  # generations without progress before a restart
    progress: float = 0.03  # the least gain in misfit that counts as any

    overfit: float = 0.03
    growth: int = 2
    raw_every: int = 3
    seeded_every: int = 3
    seeded_phase: int = 2
    smooth_rows: tuple[int, int] = 128, 256
    min_smoothed_rows: int = 1500
    smoothers: int = 80
    noise_share: float = 0.5
    node_weight: float = 1.0

    enumerated: int = 12000
    features: int = 3000  # that a generation's regressions choose from
    useful_features: int = 100
    regression_rows: int = 512
    studied: int = 5  # trees in a generation, at whose nodes regressions are made
    sums: int = 14  # such regressions for sums
    products: int = 8  # and for products
    links: int = 8  # regressions for the whole of y, under a link
    logs: int = 3
    terms: int = 6  # that forward selection takes for a sum
    factors: int = 3  # and for a product


POLICY = Policy()
