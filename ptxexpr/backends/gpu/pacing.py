"""Estimates how long GPU work takes, so that no launch takes much over a tenth of a second.

A display's watchdog ends a kernel after a few seconds, and Ctrl-C is seen only between launches.
The estimates decide where launches begin and end, and never the order of a sum.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from ptxexpr.cuda import nvrtc, streams
from ptxexpr.cuda.device import Device
from ptxexpr.ir.bytecode import Bytecode
from ptxexpr.ir.program import SPECIAL, VARIABLE, Floats
from ptxexpr.jit.thread_pool import check_cancelled
from ptxexpr.ops.machine import FLOAT64, Format
from ptxexpr.ptx.cost import library_calls
from ptxexpr.util.progress import SILENT, Progress
from ptxexpr.util.tuning import TUNING

# A word of bytecode, about one node, takes as long for one row as this many instructions of its
# type do at the peak rate. It is from the throughput table of docs/performance.md.
_INSTRUCTIONS_PER_WORD = 5.5
# What is added for each word if the math library is called, at some 200 instructions a call.
# Only the set of operators is known, so this takes one word in twelve to be a call.
_LIBRARY_INSTRUCTIONS_PER_WORD = 16.5
# Likewise for a special function, whose loops run some thousands of float64 instructions.
_SPECIAL_INSTRUCTIONS_PER_WORD, _FIRST_SPECIAL = 500, min(SPECIAL)
# A multiprocessor needs about this many warps to keep its float32 units busy.
_BUSY_WARPS = 16


def instruction_seconds(device: Device, fmt: Format) -> float:
    """Return what one arithmetic instruction for one row costs when the whole GPU is busy."""
    speed = device.speed
    return (speed.float64_ratio if fmt is FLOAT64 else 1) / speed.float32_rate


def word_seconds(device: Device, fmt: Format, code: Bytecode) -> float:
    """Estimate what a word of this bytecode costs for one row."""
    seconds = _INSTRUCTIONS_PER_WORD * instruction_seconds(device, fmt)
    if library := _library_format(code.codes.tobytes(), fmt):
        seconds += _LIBRARY_INSTRUCTIONS_PER_WORD * instruction_seconds(device, library)
    if code.codes[_FIRST_SPECIAL:VARIABLE].any():
        seconds += _SPECIAL_INSTRUCTIONS_PER_WORD * instruction_seconds(device, FLOAT64)
    return seconds


@functools.lru_cache(maxsize=256)
def _library_format(occurs: bytes, fmt: Format) -> Format | None:
    """Return the widest format in which these operators call the math library, if they do."""
    calls = [call for code, used in enumerate(occurs) if used for call in library_calls(code, fmt)]
    if not calls:
        return None
    return FLOAT64 if any(map(nvrtc.is_widened, calls)) else fmt


def least_warps(device: Device, fmt: Format) -> int:
    """Return the number of warps below which a launch only leaves the GPU idle, and is no shorter.

    Where float64 units are few, so are the warps that fill them.
    """
    speed = device.speed
    warps = 2 * _BUSY_WARPS // speed.float64_ratio if fmt is FLOAT64 else _BUSY_WARPS
    return speed.multiprocessors * max(warps, 1)


def split(seconds: Floats) -> Iterator[tuple[int, int, float]]:
    """Cut items that take these times into ranges that fit in a launch, or that hold one item.

    It yields each one's start, stop and seconds.
    """
    ends, start, before = seconds.cumsum(), 0, 0.0
    while start < len(ends):
        end = max(int(ends.searchsorted(before + TUNING.launch_seconds, "right")), start + 1)
        yield start, end, ends.item(end - 1) - before
        start, before = end, ends.item(end - 1)


class Pacer:
    """Waits between launches, once those that are queued amount to half of a full one."""

    def __init__(self, device: Device, progress: Progress = SILENT) -> None:
        self._device, self._progress = device, progress
        self._seconds, self._values = 0.0, 0

    def admit(self, seconds: float, values: int = 0) -> None:
        """Make way for a launch that takes this long and computes this many values."""
        if 2 * self._seconds >= TUNING.launch_seconds and streams.may_wait():
            self._device.synchronize()
            self.finish()
            check_cancelled()
        self._seconds += seconds
        self._values += values

    def finish(self) -> None:
        """Report the queued launches' progress, without waiting for them."""
        self._progress.advance(self._values)
        self._seconds, self._values = 0.0, 0

    def mute(self) -> None:
        """Finish, and report no further progress."""
        self.finish()
        self._progress = SILENT
