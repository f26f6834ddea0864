"""Run a search until it is exact, out of time or generations, or interrupted."""

import contextlib
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

from ptxexpr.errors import FormulaError
from ptxexpr.search.island import Island
from ptxexpr.search.model import Model
from ptxexpr.util import progress

Reason: TypeAlias = Literal["exact", "generations", "time_limit", "interrupt", "workers_lost"]
# Takes the number of generations so far, and a function that gives the best formula, at some cost.
Report: TypeAlias = Callable[[int, Callable[[], Model]], None]

# `Island.front` fits a bounded sample, and then scores on all the rows. These are for 2 cores.
_FRONT_SECONDS, _FRONT_SECONDS_PER_ROW = 0.2, 1e-7
_REDRAW_SECONDS = 0.25


class Start(NamedTuple):
    guesses: Sequence[str]  # the user's, which must all be usable
    migrants: Sequence[str]  # from other searches, whose operators and sizes may differ


class Limits(NamedTuple):
    deadline: float  # by `time.monotonic`, or inf
    generations: int | None

    def before_front(self, rows: int) -> "Limits":
        """Return the limits for the generations alone, which leave time to polish the front."""
        return self._replace(
            deadline=self.deadline - _FRONT_SECONDS - rows * _FRONT_SECONDS_PER_ROW
        )


class Outcome(NamedTuple):
    front: list[Model]
    generations: int
    reason: Reason


def evolve(island: Island, start: Start, limits: Limits, report: Report) -> Outcome:
    """Admit the formulas, run at least one generation within the limits, and polish the front."""
    durations: list[float] = []
    reason: Reason | None = None
    try:
        island.admit(start.guesses)
        for formula in start.migrants:
            with contextlib.suppress(FormulaError):
                island.admit([formula])
        while not reason:
            began = time.monotonic()
            island.step()
            durations.append(time.monotonic() - began)
            report(len(durations), lambda: island.best)
            # The median, as the generations that compile are no guide to the others.
            needed = statistics.median_low(durations[1:][-5:] or [0])
            reason = reason_to_stop(limits, len(durations), island.is_finished, needed)
        return Outcome(island.front(), len(durations), reason)
    except KeyboardInterrupt:
        return Outcome(island.front(), len(durations), "interrupt")


def reason_to_stop(limits: Limits, done: int, is_exact: bool, needed: float) -> Reason | None:
    """Say why to stop after `done` generations, if going on would take `needed` seconds."""
    if is_exact:
        return "exact"
    if done == limits.generations:
        return "generations"
    return "time_limit" if time.monotonic() + needed > limits.deadline else None


@contextlib.contextmanager
def progress_bar(limits: Limits, is_shown: bool | None) -> Iterator[Report]:
    """Show how near the first limit is. With None, do so only on a terminal or in a notebook."""
    if is_shown is None and "ipykernel" in sys.modules:
        is_shown = True
    began, drawn = time.monotonic(), -math.inf
    with progress.bar_class()(
        total=1,
        disable=None if is_shown is None else not is_shown,  # None has tqdm look for a terminal
        bar_format="{percentage:3.0f}%|{bar:10}| {elapsed} {desc}",
        dynamic_ncols=True,
        leave=False,
    ) as bar:

        def report(generations: int, find_best: Callable[[], Model]) -> None:
            nonlocal drawn
            if bar.disable or (now := time.monotonic()) < drawn + _REDRAW_SECONDS:
                return
            by_time = (now - began) / max(limits.deadline - began, 1e-9)
            by_count = generations / limits.generations if limits.generations else 0
            drawn, best, bar.n = now, find_best(), min(max(by_time, by_count), 1)
            text = f"generation {generations}, loss {best.loss:.4g}: {best.formula}"
            bar.set_description_str(" ".join(text.split()))

        yield report
