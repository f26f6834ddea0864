"""Sends objects to a Dask cluster's workers, in a way that survives the loss of any of them.

Scattered data is lost with its worker. So objects are sent as tasks, which the scheduler can rerun.
"""

import pickle
from collections.abc import Callable
from typing import Any

from ptxexpr.errors import ClusterError
from ptxexpr.ir.program import CODE
from ptxexpr.util.tuning import TUNING

# Formulas travel as indices into this list, so client and workers must agree on it.
_OPERATORS = " ".join(CODE).encode()


class Broadcast:
    """Keeps a copy of an object on each worker that has used it, for as long as this lives."""

    def __init__(self, client: Any, value: object) -> None:
        self.client, self._bytes = client, pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        self.was_used = False  # set once a call has finished, so the cluster has had workers
        self._pieces: list[Any] = []
        self._copies: dict[str | None, Any] = {}

    def on(self, worker: str | None) -> Any:
        """Return the future of that worker's copy."""
        if (copy := self._copies.get(worker)) is None:
            # The pieces have no preferred worker, as they must outlive any one of them.
            self._pieces = self._pieces or _send_in_pieces(self.client, None, self._bytes)
            copy = _submit(self.client, worker, _unpack, _OPERATORS, *self._pieces)
            kept = {w: each for w, each in self._copies.items() if each.status != "lost"}
            self._copies = kept | {worker: copy}
        return copy

    def release(self) -> None:
        """Drop the copies now, and any task that needs one, even if a traceback refers to them."""
        if self.client.status == "running":
            self.client.cancel([*self._pieces, *self._copies.values()])


def run(client: Any, worker: str | None, function: Callable[..., Any], *futures: Any) -> Any:
    """Submit a call of `function` on the futures' results, and return its future.

    A function that holds much data is sent in pieces.
    """
    data = pickle.dumps(function, pickle.HIGHEST_PROTOCOL)
    pieces = (
        [data] if len(data) <= TUNING.dask_piece_bytes else _send_in_pieces(client, worker, data)
    )
    return _submit(client, worker, _call, _OPERATORS, pieces, *futures)


def preferring(worker: str | None) -> dict[str, Any]:
    """Return the `client.submit` keywords that prefer this worker but allow any other."""
    return {"workers": [worker], "allow_other_workers": True} if worker else {}


def workers_of(client: Any) -> list[str | None]:
    """Return the workers' addresses; or [None] if there are none, so that tasks wait for any."""
    return sorted(client.nthreads()) or [None]


def _submit(client: Any, worker: str | None, function: Callable[..., Any], *arguments: Any) -> Any:
    return client.submit(function, *arguments, pure=False, **preferring(worker))


def _send_in_pieces(client: Any, worker: str | None, data: bytes) -> list[Any]:
    size = TUNING.dask_piece_bytes
    starts = range(0, len(data), size)
    return [_submit(client, worker, bytes, data[start : start + size]) for start in starts]


def _call(operators: bytes, pieces: list[bytes], *arguments: Any) -> object:
    return _unpack(operators, *pieces)(*arguments)


def _unpack(operators: bytes, *pieces: bytes) -> Any:
    if operators != _OPERATORS:
        raise ClusterError("a worker has another release of ptxexpr; install the same everywhere")
    return pickle.loads(b"".join(pieces))
