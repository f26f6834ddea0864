"""Import the modules of the search that need the packages of its extra."""

from typing import Any

from ptxexpr.errors import PtxExprError
from ptxexpr.util import forks


class MissingExtraError(PtxExprError, ImportError):
    """A package of the extra `search` is not installed."""


def load(module: str) -> Any:
    """Import a module of `ptxexpr.search`, or name the extra if it needs an absent package."""
    try:
        return forks.load(f"ptxexpr.search.{module}")
    except ModuleNotFoundError as error:
        raise MissingExtraError(f"{error}; pip install 'ptxexpr[search]' brings it") from error
