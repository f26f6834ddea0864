"""The project's targets, each beside its figure and the best peer's."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from benchmarks.report.cells import Grid, figure, speed, times, where
from benchmarks.results import Records, Result
from benchmarks.workloads import SINGLE

_SCENARIOS = "throughput", "reading", "fits", "cpu_fits", "single", "startup"
_PEERS_OF_ONE_FORMULA = "torch.compile", "jax.jit", "cupy.fuse", "lambdify to CuPy"


class _Unit(NamedTuple):
    name: str
    of: Callable[[Result], float]
    is_rate: bool = False  # so that more is better

    def show(self, value: float) -> str:
        return f"{figure(value)} {self.name}"


_GPOPS = _Unit("GPops/s", speed, is_rate=True)
_FITS = _Unit("fits/s", lambda r: r.get("fits_per_second") or r["fits"] / r["seconds"], True)
_SECONDS = _Unit("s", lambda r: r["seconds"])
_MS = _Unit("ms", lambda r: 1e3 * r["seconds"])
_EACH = _Unit("µs", lambda r: 1e6 * r["seconds"] / r["formulas"])


class _Lead(NamedTuple):
    """A target of so many times a peer's speed."""

    factor: float
    peer: str


class _Target(NamedTuple):
    work: str
    unit: _Unit
    goal: float | _Lead
    ours: Sequence[Result]  # one, or none if it was not measured
    peers: Sequence[Result] = ()

    def row(self) -> list[str]:
        unit, goal = self.unit, self.goal
        if isinstance(goal, _Lead):
            wanted = f"{goal.factor:g}x {goal.peer}'s speed"
            rivals = where(self.peers, contender=goal.peer)
            limit = unit.of(rivals[0]) / goal.factor if rivals else None
        else:
            wanted, limit = unit.show(goal), goal
        if not self.ours:
            return [self.work, wanted, "not measured", "", "", ""]

        value, peer, lead = unit.of(self.ours[0]), "", ""
        if self.peers:
            best = (max if unit.is_rate else min)(self.peers, key=unit.of)
            peer = f"{best.get('contender') or best['reader']}: {unit.show(unit.of(best))}"
            lead = times((value / unit.of(best)) ** (1 if unit.is_rate else -1))
        reaches = operator.ge if unit.is_rate else operator.le
        met = "" if limit is None else "yes" if reaches(value, limit) else "**no**"
        return [self.work, wanted, unit.show(value), peer, lead, met]


def sources(records: Records) -> Records:
    """Not quick runs, and not the peers' fits unless ours ran on the same machine."""
    used = {name: records[name] for name in _SCENARIOS if name in records}
    used = {name: record for name, record in used.items() if not record["quick"]}
    ours, peers = used.get("fits"), used.get("cpu_fits")
    if peers and not (ours and ours["hardware"] == peers["hardware"]):
        del used["cpu_fits"]
    return used


def targets(records: Records) -> Grid:
    used = {name: record["results"] for name, record in sources(records).items()}
    rows = (target.row() for target in _targets(*(used.get(name, []) for name in _SCENARIOS)))
    return [["Work", "Target", "ptxexpr", "Best peer", "Speed against it", "Met"], *rows]


def _targets(
    scores: list[Result],
    reading: list[Result],
    fits: list[Result],
    cpu_fits: list[Result],
    single: list[Result],
    startup: list[Result],
) -> Iterator[_Target]:
    for work, contender, rows, unit, goal in [
        ("Score", "GPU", 131_072, _GPOPS, 6e12),
        ("Score", "GPU", 1_310_720, _GPOPS, 6e12),
        ("Score with `fast_math`", "GPU, fast_math", 131_072, _GPOPS, 1e13),
        ("Score with `fast_math`", "GPU, fast_math", 1_310_720, _GPOPS, 1e13),
        ("Score again", "GPU", 1024, _MS, 0.2),
        ("Score, new from device arrays", "GPU, new from device arrays", 1024, _MS, 0.6),
        ("Score, new from host arrays", "GPU, new from host arrays", 1024, _MS, 2.5),
    ]:
        ours, peers = (where(scores, contender=name, rows=rows) for name in (contender, "EvoGP"))
        yield _Target(f"{work}, {rows:,} rows", unit, goal, ours, peers)

    ours, peers = (where(scores, contender=name, rows=16_384) for name in ("CPU", "pyoperon"))
    yield _Target("Score on the CPU, 16,384 rows", _MS, _Lead(5, "pyoperon"), ours, peers)

    parser = where(reading, reader="Operon's parser")
    for source, goal in ("strings", 10), ("sympy", 15):
        ours = where(reading, reader=f"Population from {source}")
        yield _Target(f"`Population` from {source}, a formula", _EACH, goal, ours, parser)

    peers = [each for each in cpu_fits if not each["contender"].startswith("ptxexpr")]
    for work in "again", "new from host arrays":
        ours = where(fits, work=work, rows=1024)
        yield _Target(f"Fit {work}, 1,024 rows", _FITS, 1e6, ours, peers)

    for formula in SINGLE:
        results = where(single, formula=formula)
        ours = where(results, contender="ptxexpr")
        peers = [each for each in results if each["contender"] in _PEERS_OF_ONE_FORMULA]
        yield _Target(
            f"One formula, {formula}, 1e8 rows", _MS, _Lead(1, "torch.compile"), ours, peers
        )

    first = where(startup, device="cuda", cache="filled")
    for result in first:
        yield _Target(
            f"First result, warm cache: {result['work'].lower()}", _SECONDS, 0.3, [result]
        )
    if not first:
        yield _Target("First result, warm cache", _SECONDS, 0.3, [])
