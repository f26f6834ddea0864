"""Splits a call's time among the functions that it goes through."""

import contextlib
import functools
import importlib
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ptxexpr.cuda.device import Device

# The internal functions of each stage, as "module:name" or "module:Class.method". They are wrapped
# while they are timed, so none may be one that serves as the key of a cache.
STAGES = {
    "parse": ["ptxexpr.frontend:read_all", "ptxexpr.calls.read_trees:read"],
    "encode": [
        "ptxexpr.passes.pipeline:encode",
        "ptxexpr.passes.pipeline:simplified",
        "ptxexpr.passes.encode_trees:encode_on_host",
        "ptxexpr.backends.gpu.device_encoder:encode",
        "ptxexpr.passes.cse:choose",
        "ptxexpr.passes.duplicates:first_duplicates",
    ],
    "link": ["ptxexpr.cuda.kernel:load"],
    "transfer": ["ptxexpr.cuda.copies:upload", "ptxexpr.cuda.copies:download"],
    "kernel": ["ptxexpr.cuda.kernel:Kernel._queue", "ptxexpr.backends.cpu.launch:_Kernel.run"],
}
REST = "the rest"


@contextlib.contextmanager
def split(
    gpu: Device | None, stages: Mapping[str, Sequence[str]] = STAGES
) -> Iterator[dict[str, float]]:
    """Yield a dict that receives the seconds of each stage and of `REST`, which sum to the whole.

    A stage's time leaves out the stages that it calls, and includes what it queued on the GPU.
    Only this thread is followed, so waiting for others counts for the stage that waits.
    """
    spent, inside = dict.fromkeys([*stages, REST], 0.0), [REST]
    thread, last = threading.get_ident(), 0.0

    def charge() -> None:
        nonlocal last
        if gpu:
            with gpu:
                gpu.synchronize()
        now = time.perf_counter()
        spent[inside[-1]] += now - last
        last = now

    def timed(stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            if threading.get_ident() != thread:
                return function(*arguments, **keywords)
            charge()
            inside.append(stage)
            try:
                return function(*arguments, **keywords)
            finally:
                charge()
                inside.pop()

        return call

    with contextlib.ExitStack() as restore:
        for stage, targets in stages.items():
            for target in targets:
                owner, function = _find(target)
                _rebind(owner, function, wrapper := timed(stage, function))
                restore.callback(_rebind, owner, wrapper, function)
        last = time.perf_counter()
        yield spent
        charge()


def _find(target: str) -> tuple[object, Callable[..., Any]]:
    module, _, path = target.partition(":")
    *classes, name = path.split(".")
    owner = functools.reduce(getattr, classes, importlib.import_module(module))
    return owner, getattr(owner, name)


def _rebind(owner: object, old: object, new: object) -> None:
    """Replace `old` with `new` in its owner, and in each module of ptxexpr that imported it."""
    ours = [module for name, module in list(sys.modules.items()) if name.startswith("ptxexpr")]
    for holder in owner, *ours:
        for name in [name for name, value in vars(holder).items() if value is old]:
            setattr(holder, name, new)
