"""How far a call has got, counted in values: formulas times rows."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ptxexpr.util import forks


class Progress:
    """Feeds a progress bar from any thread. Without a bar it does nothing."""

    def __init__(self, bar: Any = None) -> None:
        self._bar, self._lock = bar, threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it without the bar, which stays in its own process."""
        return Progress, ()

    def expect(self, values: int) -> None:
        """Add to the total, at the start of a pass over the rows."""
        if self._bar is not None:
            with self._lock:
                self._bar.total += values
                self._bar.refresh()

    def advance(self, values: int) -> None:
        if self._bar is not None:
            with self._lock:
                self._bar.update(values)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Undo the progress that is made inside, if that raises."""
        before = None if self._bar is None else (self._bar.total, self._bar.n)
        try:
            yield
        except Exception:
            if before:
                self._bar.total, done = before
                self.advance(done - self._bar.n)
            raise


SILENT = Progress()


@contextmanager
def shown(label: str) -> Iterator[Progress]:
    with bar_class()(desc=label, total=0, unit=" values", unit_scale=True) as bar:
        yield Progress(bar)


@functools.cache
def bar_class() -> Any:
    """Replace tqdm's lock, which forked children share and which fixes the start method."""
    members = {"_lock": threading.RLock(), "monitor_interval": 0}
    return type("Bar", (forks.load("tqdm.auto").tqdm,), members)


forks.in_child(bar_class.cache_clear)
