"""Define every error that ptxexpr raises. Each also derives from the matching built-in error."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

_MAX_LISTED = 8  # items that a message lists before "..."


class PtxExprError(Exception):
    """The base of all ptxexpr errors."""


class FormulaError(PtxExprError, ValueError):
    """A formula has a syntax error or uses something that cannot be evaluated."""


class DataError(PtxExprError, ValueError):
    """The data, the parameters or `out` do not fit the formula or each other."""


class OptionError(PtxExprError, ValueError):
    """A keyword argument has a value that is not one of its choices."""


class InputTypeError(PtxExprError, TypeError):
    """An argument or a column is of a kind that cannot be used."""


class MemberError(PtxExprError, IndexError):
    """A population has no formula at an index."""


class LimitError(PtxExprError, ValueError):
    """A formula is beyond a documented limit."""


class DeviceError(PtxExprError, RuntimeError):
    """The GPU is unavailable, or a CUDA call failed."""


class DeviceLostError(DeviceError):
    """A fault has ended this process's use of the GPU."""


class ClusterError(PtxExprError, RuntimeError):
    """A Dask worker cannot give the results that the client would."""


class ClosedError(PtxExprError, ValueError):
    """An array or a Dataset was used after `close()`."""


class LinkError(DeviceError):
    """A module did not compile or link. The message holds the log and the lines it names."""


class OutOfMemoryError(PtxExprError, MemoryError):
    """An allocation failed."""


@contextmanager
def host_memory() -> Iterator[None]:
    """Re-raise a `MemoryError` from NumPy or Python as `OutOfMemoryError`."""
    try:
        yield
    except OutOfMemoryError:
        raise
    except MemoryError as error:
        raise OutOfMemoryError(f"no room in host memory: {error}") from None


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return "; did you mean ...?" with the nearest known name, or "" if none is near."""
    folded = {candidate.casefold(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.casefold()[:200], folded, n=1)
    return f"; did you mean {folded[nearest[0]]!r}?" if nearest else ""


def listing(items: Iterable[str]) -> str:
    """Join the first few items with commas, and add "..." if there are more."""
    first = list(islice(items, _MAX_LISTED + 1))
    return ", ".join(first[:_MAX_LISTED]) + (", ..." if len(first) > _MAX_LISTED else "")
