"""The keywords that hold for one call: its stream, its memory budget and its progress bar."""

import sys
from contextlib import AbstractContextManager
from typing import Any

from ptxexpr import options
from ptxexpr.cuda import streams
from ptxexpr.errors import OutOfMemoryError, host_memory
from ptxexpr.options import Settings
from ptxexpr.util.progress import Progress, shown


class CallScope:
    """Checks them and puts them in force. Inside, a lack of host memory is one of our errors."""

    _call: streams.using | None = None
    _bar: AbstractContextManager[Progress] | None = None

    def __init__(
        self,
        settings: Settings,
        label: str,
        stream: object,
        budget: object,
        progress: object,
        wait: object = True,
    ) -> None:
        if budget is not None:
            settings = settings._replace(budget=options.check_budget(budget))
        if progress is not False and options.check_flag(progress, "progress"):
            self._bar = shown(label)
        if stream is not None or wait is not True:
            self._call = streams.using(stream, wait=options.check_flag(wait, "wait"))
        self._settings = settings

    def __enter__(self) -> Settings:
        if self._call:
            self._call.__enter__()
        try:
            if self._bar:
                return self._settings._replace(progress=self._bar.__enter__())
        except BaseException:
            self._bar = None
            self.__exit__(*sys.exc_info())
            raise
        return self._settings

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            if self._bar:
                self._bar.__exit__(kind, error, traceback)
        finally:
            if self._call:
                self._call.__exit__(kind, error, traceback)
            elif error:
                streams.abandon()
        if isinstance(error, MemoryError) and not isinstance(error, OutOfMemoryError):
            with host_memory():
                raise error
