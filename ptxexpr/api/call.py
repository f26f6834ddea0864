"""The keywords that hold for one call: its stream, its memory budget and its progress bar."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from ptxexpr import options
from ptxexpr.cuda import streams
from ptxexpr.errors import host_memory
from ptxexpr.options import Settings
from ptxexpr.util.progress import SILENT, shown


@contextmanager
def calling(
    settings: Settings, label: str, stream: object, memory_budget: object, progress: object
) -> Iterator[Settings]:
    """Checks them, and gives the settings with them. `label` is for the bar."""
    if stream is None and memory_budget is None and progress is False:
        with host_memory():
            yield settings
        return
    budget = options.check_budget(memory_budget)
    bar = shown(label) if options.check_flag(progress, "progress") else nullcontext(SILENT)
    with host_memory(), streams.using(stream), bar as meter:
        yield settings._replace(budget=budget, progress=meter)
