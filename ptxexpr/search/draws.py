"""Random numbers for loops. Each is a hash of a key and a counter, so no loop carries a state.

The arithmetic is on 32-bit words in 64-bit integers, so the CPU and the GPU draw the same numbers.
"""

from typing import Any, TypeAlias

import numpy as np

from ptxexpr.errors import OptionError
from ptxexpr.jit.loops import helper

Seed: TypeAlias = "int | np.random.Generator | None"

_WORD, _UNIT = 0xFFFFFFFF, 2.0**-32
_GOLDEN = 0x9E3779B9  # 2³²/φ, which spreads consecutive counters
_MULTIPLIER = 0x045D9F3B  # below 2³¹, so that no product overflows


def key_for(seed: Seed, purpose: int) -> tuple[int, int]:
    """Turn a `seed=` into a loop's argument. One seed gives unrelated keys for two purposes."""
    if isinstance(seed, int | np.integer) and not isinstance(seed, bool) and seed >= 0:
        bits = (int(seed) * 16 + purpose + 1) * 0x9E3779B97F4A7C15 % (2**61 - 1)
    elif seed is None or isinstance(seed, np.random.Generator):
        bits = int(np.random.default_rng(seed).integers(2**61))
    else:
        raise OptionError(f"seed must be an integer of 0 or more, or a Generator, not {seed!r}")
    return divmod(bits, 2**31)


@helper
def mix(number: int) -> int:
    """Hash an integer's low 32 bits to 32 bits."""
    word = number & _WORD
    word = (word ^ word >> 16) * _MULTIPLIER & _WORD
    word = (word ^ word >> 16) * _MULTIPLIER & _WORD
    return word ^ word >> 16


@helper
def item_key(key: tuple[int, int], item: int) -> int:
    """Return the key of one item's draws."""
    return mix(mix(item * _GOLDEN + key[0]) ^ key[1])


@helper
def uniform(key: int, counter: int) -> float:
    """Draw from [0, 1)."""
    return mix(key + counter * _GOLDEN) * _UNIT


@helper
def below(key: int, counter: int, stop: int) -> int:
    """Draw an integer from 0 up to `stop`."""
    return int(uniform(key, counter) * stop)


@helper
def bell(key: int, counter: int) -> float:
    """Draw from a distribution that is nearly the standard normal one: the sum of four bytes."""
    word = mix(key + counter * _GOLDEN)
    return ((word & 255) + (word >> 8 & 255) + (word >> 16 & 255) + (word >> 24) - 510) / 147.8


@helper
def choose(key: int, counter: int, cumulative: Any, stop: int) -> int:
    """Draw an index below `stop`, given the running sums of the indices' odds."""
    point, index = uniform(key, counter) * cumulative[stop - 1], 0
    while index < stop - 1 and cumulative[index] <= point:
        index += 1
    return index
