"""Sets each of the project's targets beside its measured figure and the best peer's.

The docstrings say what limits those that are missed. Their times and shares of GPU kernels are from
profiles on an NVIDIA H200, with Nsight Compute for the hardware's counters.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from benchmarks.report.cells import Grid, figure, speed, times, where
from benchmarks.results import Records, Result
from benchmarks.workloads import SINGLE

_PEERS_OF_ONE_FORMULA = "torch.compile", "jax.jit", "cupy.fuse", "lambdify to CuPy"
_FITS_AGAINST_PLAIN = ("Huber's loss", 1024, 1.5), ("bounds", 1024, 1.5), ("own rows", 200, 2)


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
_MICROSECONDS = _Unit("µs", lambda r: 1e6 * r["seconds"])
_AFTER_SETUP = _Unit("s", lambda r: r["seconds"] - r["import_seconds"] - r["context_seconds"])
_SHARE_OF_A_COPY = _Unit(
    "%", lambda r: 100 * r["bytes"] / r["seconds"] / r["copy_bytes_per_second"], True
)
_EACH = _Unit("µs", lambda r: 1e6 * r["seconds"] / r["formulas"])


class _Lead(NamedTuple):
    """Sets a target as a multiple of a peer's speed."""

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
            limit = (
                unit.of(rivals[0]) * goal.factor ** (1 if unit.is_rate else -1) if rivals else None
            )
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
    """Return the records that the targets are judged by, which leaves out quick runs."""
    used = {name: records[name] for name in _TARGETS if name in records}
    return {name: each for name, each in used.items() if each["results"] and not each["quick"]}


def targets(records: Records, footnotes: Mapping[str, str] | None = None) -> Grid:
    """Return a row for each target. `footnotes` has a mark for the rows of each scenario."""
    used = {name: record["results"] for name, record in sources(records).items()}
    grid = [["Work", "Target", "ptxexpr", "Best peer", "Speed against it", "Met"]]
    for scenario, targets_of in _TARGETS.items():
        for target in targets_of(used.get(scenario, [])):
            work, *cells = target.row()
            mark = footnotes and target.ours and footnotes[scenario]
            grid.append([f"{work} {mark}" if mark else work, *cells])
    return grid


def _throughput(scores: list[Result]) -> Iterator[_Target]:
    """Yield the targets for scoring again.

    With `fast_math` no one unit is full. The interpreter issues in 63% of cycles, with the L1 data
    pipe at 64% and the special-function unit at 51%, and pays a dispatch for every instruction. The
    exact kernel issues in 72%, and its requests to the instruction cache are at 85% of their peak.
    """
    for work, contender, rows, unit, goal in [
        ("Score", "GPU", 131_072, _GPOPS, 6e12),
        ("Score", "GPU", 1_310_720, _GPOPS, 6e12),
        ("Score with `fast_math`", "GPU, fast_math", 131_072, _GPOPS, 1e13),
        ("Score with `fast_math`", "GPU, fast_math", 1_310_720, _GPOPS, 1e13),
        ("Score again", "GPU", 1024, _MS, 0.2),
    ]:
        ours, peers = (where(scores, contender=name, rows=rows) for name in (contender, "EvoGP"))
        yield _Target(f"{work}, {rows:,} rows", unit, goal, ours, peers)

    ours, peers = (where(scores, contender=name, rows=16_384) for name in ("CPU", "pyoperon"))
    yield _Target("Score on the CPU, 16,384 rows", _MS, _Lead(6, "pyoperon"), ours, peers)


def _new_populations(scores: list[Result]) -> Iterator[_Target]:
    """Yield the targets for a new population, which latency limits on few rows.

    For 10,000 trees the check takes 19 µs and the encoder 71, each on a thread for each tree. The
    interpreter takes 33 on 64 rows and 111 on 1,024. Python and three launches take about 110 µs,
    part of which overlaps them, and `errors="raise"` adds a wait of 35. Linear scaling adds six
    launches, with 75 µs of kernels. Host arrays wait a few tenths of a millisecond for each of the
    thread pool's check, copy and encoding. Strings take 5 ms to read, and then the full passes.
    """
    for contender, formulas, rows, unit, goal in [
        ("Device arrays", 10_000, 1024, _MS, 0.3),
        ("An EvoGP forest", 10_000, 1024, _MS, 0.3),
        ("Device arrays, linear scaling", 10_000, 1024, _MS, 0.38),
        ("Device arrays", 10_000, 64, _MS, 0.12),
        ("Device arrays", 100, 1024, _MS, 0.1),
        ("Host arrays", 10_000, 1024, _MS, 0.7),
        ("Strings", 10_000, 1024, _MS, 8),
        ("Device arrays", 10_000, 131_072, _GPOPS, 8e12),
        ("Device arrays, fast_math", 10_000, 131_072, _GPOPS, 1.1e13),
    ]:
        race = where(scores, formulas=formulas, rows=rows)
        ours, peers = where(race, contender=contender), where(race, contender="EvoGP")
        work = f"Score {formulas:,} new on {rows:,} rows, from {_in_a_sentence(contender)}"
        yield _Target(work, unit, goal, ours, peers)

    ours = where(scores, contender="The host's time to queue one", formulas=10_000, rows=1024)
    yield _Target("The host's time to queue 10,000 new on 1,024 rows", _MICROSECONDS, 80, ours)
    ours, again = (where(scores, contender=f"CPU, {name}") for name in ("host arrays", "again"))
    work = "Score 10,000 new on 256 rows on the CPU, against again"
    yield _Target(work, _against(again), 1.5, ours if again else [])


def _generation(results: list[Result]) -> Iterator[_Target]:
    ours, peers = (where(results, contender=name) for name in ("GPU, queued", "EvoGP"))
    yield _Target("Select, breed and score 10,000 on 1,024 rows, queued", _MS, 0.4, ours, peers)


def _training(results: list[Result]) -> Iterator[_Target]:
    race, peer = where(results, device="GPU", by="parameters"), "eager PyTorch"
    ours, peers = (where(race, contender=name) for name in ("ptxexpr", peer))
    yield _Target("Forward and backward, 1,000 on 1,024 rows", _MS, _Lead(100, peer), ours, peers)


def _reading(results: list[Result]) -> Iterator[_Target]:
    parser = where(results, reader="Operon's parser")
    for source, goal in ("strings", 10), ("sympy", 15):
        ours = where(results, reader=f"Population from {source}")
        yield _Target(f"`Population` from {source}, a formula", _EACH, goal, ours, parser)


def _fits(results: list[Result]) -> Iterator[_Target]:
    """Yield the targets for fits on the GPU.

    Each of the 11 passes is followed by the solver's steps, which take 150 to 200 µs whatever the
    rows, as a thread takes a formula and all wait for the widest. A pass takes 55 µs on 128 rows,
    and 370 on 1,024. Differentiating takes 1.2 ms, and the host adds as much.
    """
    for rows, goal in (1024, 5), (128, 1.5), (16_384, 50):
        ours = where(results, work="new from device arrays", rows=rows)
        yield _Target(f"Fit 10,000 new on {rows:,} rows, from device arrays", _MS, goal, ours)
    ours = where(results, work="again", rows=1024)
    yield _Target("Fit again, 1,024 rows", _FITS, 1e6, ours)
    for work, rows, goal in _FITS_AGAINST_PLAIN:
        ours, plain = (where(results, work=each, rows=rows) for each in (work, "again"))
        label = f"Fit with {work}, {rows:,} rows, against a plain fit"
        yield _Target(label, _against(plain), goal, ours if plain else [])


def _cpu_fits(results: list[Result]) -> Iterator[_Target]:
    """Yield the target for fits on the CPU.

    One thread spends 41% on operators, 22% on the products, 20% on dispatch and 10% on the solver.
    """
    ours, peers = (where(results, contender=name) for name in ("ptxexpr, new", "pyoperon"))
    yield _Target("Fit on the CPU, 1,024 rows", _FITS, _Lead(4, "pyoperon"), ours, peers)


def _against(baseline: Sequence[Result]) -> _Unit:
    return _Unit("times as long", lambda r: r["seconds"] / baseline[0]["seconds"])


def _single(results: list[Result]) -> Iterator[_Target]:
    for formula in SINGLE:
        race, goal = where(results, formula=formula), _Lead(1, "torch.compile")
        ours = where(race, contender="ptxexpr")
        peers = [each for each in race if each["contender"] in _PEERS_OF_ONE_FORMULA]
        yield _Target(f"One formula, {formula}, 1e8 rows", _MS, goal, ours, peers)


def _bus(results: list[Result]) -> Iterator[_Target]:
    """Yield the targets for host data, which the host's copy into pinned memory limits."""
    rate = _Unit("GB/s", lambda r: 4 * 7 * r["rows"] / r["seconds"] / 1e9, is_rate=True)
    for rows, contender, unit, goal in [
        (10**5, "ptxexpr", _MS, _Lead(1, "numexpr")),
        (10**6, "ptxexpr", _MS, _Lead(2, "numexpr")),
        (10**7, 'ptxexpr, `device="cuda"`', rate, 30),
    ]:
        race = where(results, layout="table", rows=rows)
        ours, peers = (where(race, contender=name) for name in (contender, "numexpr"))
        yield _Target(f"Waves from a host table of {rows:,} rows", unit, goal, ours, peers)


def _outputs(results: list[Result]) -> Iterator[_Target]:
    race = [each for each in where(results, device="cuda") if "copy_bytes_per_second" in each]
    ours, work = where(race, contender="ptxexpr"), "A 3 × 3 Jacobian Matrix, 1e7 rows"
    peers = [each for each in race if each not in ours]
    yield _Target(f"{work}, against a copy", _SHARE_OF_A_COPY, 85, ours)
    yield _Target(work, _MS, _Lead(1, "torch.compile"), ours, peers)


def _small_calls(results: list[Result]) -> Iterator[_Target]:
    """Yield two targets, each judged by its worst case over formulas, dtypes and rows."""

    def peer_of(result: Result) -> list[Result]:
        case = {key: result[key] for key in ("formula", "dtype", "rows")}
        return where(results, contender="lambdify", **case)

    def against_peer(result: Result) -> float:
        return float(result["seconds"] / peer_of(result)[0]["seconds"])

    compiled = where(results, contender="compile")
    larger = [each for each in compiled if each["rows"] >= 1000]
    for rows, goal, cases, badness in [
        ("1 row", 15, where(compiled, rows=1), _SECONDS.of),
        ("1,000 rows or more", _Lead(1, "lambdify"), larger, against_peer),
    ]:
        worst = sorted(cases, key=badness)[-1:]
        peers = peer_of(*worst) if worst else []
        work = f"One compiled formula on the CPU, {rows}, at worst"
        yield _Target(work, _MICROSECONDS, goal, worst, peers)


def _small_scores(results: list[Result]) -> Iterator[_Target]:
    """Yield the target for a score that is only Python, one launch and its wait."""
    worst = sorted(where(results, device="cuda", form="Population"), key=_SECONDS.of)[-1:]
    yield _Target("Score one formula again, 1,024 rows, at worst", _MICROSECONDS, 45, worst)


def _startup(results: list[Result]) -> Iterator[_Target]:
    population = "10,000 formulas from prefix arrays scored"
    ours = where(results, work=f"{population} and fitted", cache="empty")
    yield _Target(f"Empty caches, GPU: {population} and fitted", _SECONDS, 5, ours)
    for work in "One formula evaluated", "100 strings scored", population:
        label = f"Filled caches, GPU, after the import and the context: {_in_a_sentence(work)}"
        yield _Target(label, _AFTER_SETUP, 0.3, where(results, work=work, cache="filled"))


def _cpu_startup(results: list[Result]) -> Iterator[_Target]:
    calls = (f"100 strings {verb}" for verb in ("scored", "fitted", "differentiated"))
    cold = {"The README's four rows": 3} | dict.fromkeys(calls, 4)
    for cache, goals in ("empty", cold), ("filled", dict.fromkeys(cold, 0.4)):
        for work, goal in goals.items():
            label = f"{cache.title()} caches, CPU: {_in_a_sentence(work)}"
            yield _Target(label, _SECONDS, goal, where(results, work=work, cache=cache))


def _in_a_sentence(label: str) -> str:
    return label[0].lower() + label[1:]


# For each scenario, the function from its results to its targets.
_TARGETS: dict[str, Callable[[list[Result]], Iterator[_Target]]] = {
    "throughput": _throughput,
    "new_populations": _new_populations,
    "generation": _generation,
    "training": _training,
    "reading": _reading,
    "fits": _fits,
    "cpu_fits": _cpu_fits,
    "single": _single,
    "bus": _bus,
    "outputs": _outputs,
    "small_calls": _small_calls,
    "small_scores": _small_scores,
    "cpu_startup": _cpu_startup,
    "startup": _startup,
}
