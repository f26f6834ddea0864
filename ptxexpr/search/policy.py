"""Holds the numbers that steer a search. `python -m benchmarks.recovery` measures their effect.

Those in pairs are for the CPU and for a GPU. A GPU's were chosen on the CPU, by a clock that
charged scores and fits what an H200 takes.
"""

from dataclasses import dataclass


@dataclass
class Policy:
    # Rows
    rows: tuple[int, int] = 64, 256  # of the first sample
    smooth_rows: tuple[int, int] = 128, 256  # of a sample of y without its noise
    max_rows: tuple[int, int] = 2048, 4096  # of any sample
    judged_rows: tuple[int, int] = 16384, 65536  # on which the final constants are fitted
    rows_per_column: int = 16  # that a sample has at least, up to `regression_rows`
    regression_rows: int = 512
    overfit: float = 0.03  # the misfit by which a sample may flatter its best tree before it grows
    min_smoothed_rows: int = 1500
    smoothers: int = 80  # trees whose linear combination stands for y

    # Evolution
    broods: tuple[int, int] = 1, 4  # in a generation, each bred from the best of those before
    children: tuple[int, int] = 1000, 5000  # in a brood
    fitted: tuple[int, int] = 240, 2500  # of those
    kept: tuple[int, int] = 8, 24  # trees of each size
    iterations: int = 6  # of a child's fit
    parsimony: float = 0.02  # the misfit that a node must gain, on 128 rows
    tournament: int = 4
    progress: float = 0.03  # the least gain in misfit that counts as any
    patience: int = 5  # generations without progress before a restart
    lifetime: int = 12  # generations of the first evolution. Each gets a quarter of that more.

    # Regressions in each generation
    enumerated: int = 12000  # small formulas
    features: int = 3000  # that the regressions choose from
    useful_features: int = 100  # that are remembered and varied
    studied: int = 5  # trees, at whose nodes regressions are made
    sums: int = 14  # such regressions for sums
    products: int = 8  # and for products
    links: int = 8  # regressions for a sum that gives y under a link
    logs: int = 3  # and for a product that gives y
    terms: int = 6  # that forward selection takes for a sum
    factors: int = 3  # and for a product


POLICY = Policy()
