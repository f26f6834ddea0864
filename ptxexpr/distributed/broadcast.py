"""Sends objects to a Dask cluster's workers, in a way that survives the loss of any of them.

What is scattered dies with its worker. These are tasks, which the scheduler can run again.
"""

import pickle
from collections.abc import Callable
from typing import Any

from ptxexpr.errors import ClusterError
from ptxexpr.ir.program import CODE
from ptxexpr.util.tuning import TUNING

_OPERATORS = " ".join(CODE).encode()  # whose places are the codes that formulas travel as


class Broadcast:
    """A copy of an object that stays on each worker that has used it, until this is dropped."""

    def __init__(self, client: Any, value: object) -> None:
        self.client, self._bytes = client, pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        self.was_used = False  # by a call that has ended, so the cluster has had workers
        self._pieces: list[Any] = []
        self._copies: dict[str | None, Any] = {}

    def on(self, worker: str | None) -> Any:
        """Return the future of that worker's copy."""
        if (copy := self._copies.get(worker)) is None:
            # The pieces prefer no worker, as they must outlive each one.
            self._pieces = self._pieces or _send(self.client, None, self._bytes)
            copy = _submit(self.client, worker, _unpack, _OPERATORS, *self._pieces)
            kept = {w: each for w, each in self._copies.items() if each.status != "lost"}
            self._copies = kept | {worker: copy}
        return copy


def run(client: Any, worker: str | None, function: Callable[..., Any], *futures: Any) -> Any:
    """The future of a call with the results of these. The function may hold much data."""
    data = pickle.dumps(function, pickle.HIGHEST_PROTOCOL)
    pieces = [data] if len(data) <= TUNING.dask_piece_bytes else _send(client, worker, data)
    return _submit(client, worker, _call, _OPERATORS, pieces, *futures)


def preferring(worker: str | None) -> dict[str, Any]:
    """Dask's keywords for that worker while it lives, and else for any."""
    return {"workers": [worker], "allow_other_workers": True} if worker else {}


def workers_of(client: Any) -> list[str | None]:
    """While there are none, tasks wait for the first that comes."""
    return sorted(client.nthreads()) or [None]


def _submit(client: Any, worker: str | None, function: Callable[..., Any], *arguments: Any) -> Any:
    return client.submit(function, *arguments, pure=False, **preferring(worker))


def _send(client: Any, worker: str | None, data: bytes) -> list[Any]:
    size = TUNING.dask_piece_bytes
    starts = range(0, len(data), size)
    return [_submit(client, worker, bytes, data[at : at + size]) for at in starts]


def _call(operators: bytes, pieces: list[bytes], *arguments: Any) -> object:
    return _unpack(operators, *pieces)(*arguments)


def _unpack(operators: bytes, *pieces: bytes) -> Any:
    if operators != _OPERATORS:
        raise ClusterError("a worker has another release of ptxexpr; install the same everywhere")
    return pickle.loads(b"".join(pieces))
