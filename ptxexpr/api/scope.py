"""The keywords that hold for one call: its stream, its memory budget and its progress bar."""

from contextlib import ExitStack
from typing import Any

from ptxexpr import options
from ptxexpr.cuda import streams
from ptxexpr.errors import OutOfMemoryError, host_memory
from ptxexpr.options import Settings
from ptxexpr.util.progress import shown


class CallScope:
    """Checks them and puts them in force. Inside, a lack of host memory is one of our errors."""

    def __init__(
        self,
        settings: Settings,
        label: str,
        stream: object,
        budget: object,
        progress: object,
        wait: object = True,
    ) -> None:
        self._settings, self._label, self._keywords = (
            settings,
            label,
            (stream, budget, progress, wait),
        )
        self._stack: ExitStack | None = None

    def __enter__(self) -> Settings:
        stream, budget, progress, wait = self._keywords
        if stream is None and budget is None and progress is False and wait is True:
            return self._settings
        settings = self._settings._replace(budget=options.check_budget(budget))
        has_bar = options.check_flag(progress, "progress")
        with ExitStack() as stack:
            stack.enter_context(streams.using(stream, wait=options.check_flag(wait, "wait")))
            if has_bar:
                settings = settings._replace(progress=stack.enter_context(shown(self._label)))
            self._stack = stack.pop_all()
        return settings

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self._stack:
            self._stack.__exit__(kind, error, traceback)
        elif kind:
            streams.abandon()
        if isinstance(error, MemoryError) and not isinstance(error, OutOfMemoryError):
            with host_memory():
                raise error
