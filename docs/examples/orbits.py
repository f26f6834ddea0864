"""Print a table of orbits as CSV, in which a search can find Kepler's third law.

    python orbits.py > orbits.csv
    ptxexpr search orbits.csv --target period

The period is 2π·sqrt(a³/M), with noise. The tilt is a decoy.
"""

import sys

import numpy as np

rng = np.random.default_rng(0)
a, M, tilt = rng.uniform(1, 5, (3, 1000))
period = 2 * np.pi * np.sqrt(a**3 / M) + rng.normal(0, 0.5, 1000)
table = np.column_stack([a, M, tilt, period])
np.savetxt(sys.stdout, table, "%.5f", ",", header="a,M,tilt,period", comments="")
