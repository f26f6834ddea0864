"""Times a forward and a backward pass through a population, beside a loop in eager PyTorch."""

import ctypes
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import ptxexpr as px
from benchmarks import checks, forms, workloads
from benchmarks.harness import Call, Check, device_peak, in_new_process
from benchmarks.results import Results
from benchmarks.work import Work, table, who
from benchmarks.workloads import Tree
from ptxexpr.cuda import discovery

_OURS, _EAGER = "ptxexpr", "eager PyTorch"
_NOISE = 2.0**-22  # relative, in the inputs
_RUNS = ("float64", 0), ("float64", _NOISE), ("float32", 0)  # the reference, and what may move it
_STABLE = 1e-5  # by which those may move a weighted derivative by the data, which is below 1
_ADDED_TERMS = 16  # c*x that each tree gains, for the same formulas with more parameters


def training(work: Work) -> Results:
    """Time the gradients of 1,000 formulas' values in PyTorch, beside a loop over the formulas.

    Every constant is a parameter, and there are 1,024 rows. The last case adds 16 terms to each
    tree. The peak is the most memory that a warm step adds to its inputs.
    """
    import torch

    trees, rows = work.trees[: work.size(1000, 20)], work.size(1024, 64)
    devices = ["cuda", "cpu"] if work.gpu and torch.cuda.is_available() else ["cpu"]
    cases = [(trees, "parameters"), (trees, "parameters and data")]
    cases += [] if work.quick else [(list(map(_widened, trees)), "parameters and data")]
    for own, by in cases:
        size = {"formulas": len(own), "rows": rows, "by": by}
        size["parameters"] = sum(len(forms.constants(tree)) for tree in own)
        check = _checker(own, rows)
        slopes = _stable_slopes(own, rows) if "data" in by else None
        for device in devices:
            for contender in _OURS, _EAGER:
                step = partial(_step, contender, own, rows, by, device)
                result = who(contender, device="GPU" if device == "cuda" else "CPU")
                result["peak_bytes"] = _peak(step, device, fresh=not work.quick)
                whole = check
                if slopes and contender == _OURS:
                    whole = partial(_check_with_data, check, step, *slopes)
                yield from work.race(iter([(result, step(), whole)]), size)


def _widened(tree: Tree) -> Tree:
    for i in range(_ADDED_TERMS):
        tree = "add", tree, ("mul", ("c", 0.5), ("x", i % workloads.COLUMNS))
    return tree


def _step(
    contender: str,
    trees: Sequence[Tree],
    rows: int,
    by: str,
    device: str,
    dtype: str = "float32",
    noise: float = 0,
    weights: Any = None,
) -> Call:
    """Return what gives the gradients of the values' sum under weights, and waits."""
    import torch

    from ptxexpr.integrations.torch import evaluate

    tensor = partial(_tensor, device=device, dtype=dtype, noise=noise)

    population = px.Population.from_prefix(*forms.prefix_arrays(trees), parameters="constants")
    params = tensor(population.constants, requires_grad=True)
    x = tensor(table(rows)[0], requires_grad="data" in by)
    if weights is None:
        weights = np.random.default_rng(0).uniform(0.5, 1, (len(trees), rows))
    cotangents = tensor(weights)

    def eager() -> Any:
        columns, pairs = x.T.contiguous().unbind(), zip(trees, params.unbind(), strict=True)
        values = (_eager(torch, tree, columns, iter(own.unbind())) for tree, own in pairs)
        return torch.stack([each.expand(rows) for each in values])

    forward = eager if contender == _EAGER else partial(evaluate, population, x, params=params)

    def step() -> Any:
        gradients = torch.autograd.grad(forward(), [params, x][: 1 + x.requires_grad], cotangents)
        if device == "cuda":
            torch.cuda.synchronize()
        return gradients

    return step


def _tensor(
    values: np.ndarray, device: str, dtype: str, noise: float, requires_grad: bool = False
) -> Any:
    import torch

    values = values * (1 + noise * np.random.default_rng(1).normal(size=values.shape))
    return torch.tensor(values).to(device, getattr(torch, dtype)).requires_grad_(requires_grad)


def _eager(torch: Any, tree: Tree, columns: Sequence[Any], constants: Any) -> Any:
    op, *operands = tree
    if op in ("x", "c"):
        return columns[operands[0]] if op == "x" else next(constants)
    return getattr(torch, op)(*[_eager(torch, each, columns, constants) for each in operands])


def _checker(trees: Sequence[Tree], rows: int) -> Check:
    """Compare the gradients by the parameters with float64's, where those are stable."""
    want, *moved = (_step(_EAGER, trees, rows, "parameters", "cpu", *run)()[0] for run in _RUNS)
    is_stable = (want - moved[0]).abs().maximum((want - moved[1]).abs()) < 1e-3 * want.abs()

    def check(found: Sequence[Any]) -> None:
        checks.agree(found[0].cpu()[is_stable], want[is_stable], 1e-2, share=checks.MIN_SHARE)

    return check


def _stable_slopes(trees: Sequence[Tree], rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return weights of (formulas, rows), and the float64 gradient by the data under them.

    A row's gradient sums over all the formulas, so one that is steep there hides the others. These
    weights bring each formula's share below 1, and are 0 where it is ill-conditioned.
    """
    import torch

    def jacobian(tree: Tree, dtype: str, noise: float) -> Any:
        x = _tensor(table(rows)[0], "cpu", dtype, noise, requires_grad=True)
        constants = _tensor(np.array(forms.constants(tree)), "cpu", dtype, noise)
        values = _eager(torch, tree, x.unbind(1), iter(constants)) + 0 * x[:, 0]
        return torch.autograd.grad(values.sum(), x)[0].where(values.isfinite()[:, None], np.nan)

    weights, total = np.zeros((len(trees), rows)), np.zeros(table(rows)[0].shape)
    for tree, own in zip(trees, weights, strict=True):
        want, *moved = (jacobian(tree, *run).double().numpy() for run in _RUNS)
        with np.errstate(all="ignore"):
            scale = 1 / (1 + abs(want).max(1))
            is_stable = abs(np.array(moved) - want).max((0, 2)) * scale < _STABLE
        own[is_stable] = scale[is_stable]
        total[is_stable] += (own[:, None] * np.nan_to_num(want))[is_stable]
    checks.require(np.mean(weights > 0) > 0.5, "most derivatives are NaN or unstable")
    return weights, total


def _check_with_data(
    check: Check, step: Callable[..., Call], weights: np.ndarray, expected: np.ndarray, found: Any
) -> None:
    """Also run the step under those weights, and compare every element of that gradient."""
    check(found)
    checks.agree(step(weights=weights)()[1].cpu(), expected, 0, _STABLE * len(weights))


def _peak(make: Callable[[], Call], device: str, *, fresh: bool) -> int:
    """Return the most bytes that a warm step adds to what its inputs take."""
    if device == "cpu":
        return in_new_process(partial(_host_peak, make)) if fresh else _host_peak(make)
    import torch

    (step := make())()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with device_peak(discovery.SYSTEM.device(0)) as peak:
        step()
    return int(peak[0] + torch.cuda.max_memory_allocated() - before)


def _host_peak(make: Callable[[], Call]) -> int:
    def status(name: str) -> int:
        return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    (step := make())()
    ctypes.CDLL(None).malloc_trim(0)  # or the step would reuse what the first one freed
    Path("/proc/self/clear_refs").write_text("5")  # which resets the high-water mark
    before = status("VmRSS")
    step()
    return status("VmHWM") - before
