"""`evaluate` and `score` for PyTorch, which take tensors and take part in autograd."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from ptxexpr import options
from ptxexpr.api import autodiff, evaluation, scores
from ptxexpr.api.call import Call
from ptxexpr.api.dataset import Dataset
from ptxexpr.api.dialect import DialectLike
from ptxexpr.api.population import Population, is_batch
from ptxexpr.calls.bound import bind, public
from ptxexpr.calls.formulas import Formulas
from ptxexpr.calls.free_names import FreeFormulas
from ptxexpr.calls.vjp import vjp
from ptxexpr.cuda import streams
from ptxexpr.cuda.array import DeviceArray
from ptxexpr.data.columns import holds_dask, to_array
from ptxexpr.data.params import is_named
from ptxexpr.data.snapshots import snapshot
from ptxexpr.data.store import ColumnStore
from ptxexpr.errors import InputTypeError, OptionError, PtxExprError
from ptxexpr.frontend.source import Source
from ptxexpr.integrations import _torch_losses
from ptxexpr.losses.builtin import Objective
from ptxexpr.options import Names

__all__ = ["evaluate", "score"]

F = TypeVar("F", bound=Callable[..., Any])
# Turns a result's cotangent and the tensors that it came from into their gradients.
_Backward = Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor | None]]


def _uncompiled(function: F) -> F:
    """Keep `torch.compile` from tracing a function, and all that it calls."""
    return cast(F, torch.compiler.disable(function))


@_uncompiled
def evaluate(
    formulas: object,
    data: object,
    *,
    params: object = None,
    variables: Names = None,
    parameters: Names | Literal["constants", "free"] = None,
    dialect: DialectLike = None,
    dtype: object = None,
    fast_math: bool = False,
) -> Tensor:
    """Evaluate formulas as `px.evaluate` does, into a tensor of (formulas, rows) or (rows,).

    It can be differentiated once by `data` and by `params`, each a tensor or a mapping of tensors.
    A row whose cotangent is 0 adds nothing to any gradient, even where its formula is NaN.
    """
    inputs = _Inputs.of(formulas, data, params, variables, parameters, dialect, dtype, fast_math)
    if holds_dask(data) or (isinstance(data, Dataset) and data.device == "cluster"):
        raise InputTypeError("a tensor cannot hold values that are on a cluster; compute the data")
    [values] = inputs.run(evaluation.evaluate)
    return inputs.attach(values, functools.partial(_pull_back, inputs.for_backward()))


@_uncompiled
def score(
    formulas: object,
    data: object,
    y: object = None,
    weights: object = None,
    *,
    loss: object = "mse",
    linear_scaling: bool = False,
    delta: float | None = None,
    rows: object = None,
    group: object = None,
    params: object = None,
    variables: Names = None,
    parameters: Names | Literal["constants", "free"] = None,
    dialect: DialectLike = None,
    dtype: object = None,
    fast_math: bool = False,
) -> Tensor:
    """Score formulas as `px.score` does, into a float64 tensor of (formulas,) or ().

    A score that is not finite is a constant, so its formula adds nothing to any gradient.

    Args:
        data: A `Dataset`, over which no predictions are kept and only `params` has a gradient. Or
            what `evaluate` takes, with `y` and any `weights`, all of which can have gradients.
        y, weights: One for each row, unless `data` is a Dataset.
        rows, group: Only for a Dataset.
    """
    inputs = _Inputs.of(formulas, data, params, variables, parameters, dialect, dtype, fast_math)
    if isinstance(data, Dataset):
        if y is not None or weights is not None:
            raise OptionError("a Dataset has its own y and weights; give them when it is made")
        how = {"loss": loss, "linear_scaling": linear_scaling, "delta": delta}
        return _score_dataset(inputs, how | {"rows": rows, "group": group})
    if y is None:
        raise InputTypeError("there is no y; pass score(formulas, X, y), or a px.Dataset(X, y)")
    if rows is not None or group is not None:
        raise OptionError("rows= and group= need a Dataset; index the tensors instead")
    with inputs.queue():
        call = inputs.call()
        call.formulas.check_no_equation()
    is_scaled = options.check_flag(linear_scaling, "linear_scaling")
    objective = Objective.of(loss, delta, is_scaled, call.formulas.dialect)
    predictions = evaluate(inputs.formulas, data, params=params, **inputs.keywords)
    with inputs.queue():
        checked = _torch_losses.check_targets(objective, predictions, y, weights, many=call.many)
    return _torch_losses.score(evaluate, objective, *checked)


class _Inputs(NamedTuple):
    """Holds a call's arguments. Each tensor in `data` or `params` is replaced by a `_Slot`."""

    formulas: object
    data: Any
    params: Any
    keywords: dict[str, Any]
    tensors: Sequence[Tensor]
    device: torch.device  # that does the work
    home: torch.device  # that gets the result
    store: ColumnStore | None = None  # what the backward pass reads in place of a streamed Dataset

    @staticmethod
    def of(
        formulas: Any,
        data: object,
        params: object,
        variables: Names,
        parameters: Any,
        dialect: DialectLike,
        dtype: object,
        fast_math: bool,
    ) -> "_Inputs":
        """Read whatever could be used up, or be changed before the backward pass."""
        tensors: list[Tensor] = []

        def slot(value: object) -> object:
            if not isinstance(value, Tensor):
                return value
            tensors.append(value)
            return _Slot(len(tensors) - 1)

        data = _map(slot, data, isinstance(data, Mapping))
        params = _map(slot, params, is_named(params))
        keywords: dict[str, Any] = {
            "variables": options.check_names(variables, "variables"),
            "parameters": options.check_parameters(parameters),
            "dialect": dialect,
            "dtype": dtype,
            "fast_math": fast_math,
        }
        if is_batch(formulas) and not isinstance(formulas, Population | Source):
            formulas = Population(formulas, parameters=keywords["parameters"], dialect=dialect)
        device = home = next((t.device for t in tensors if not t.is_cpu), torch.device("cpu"))
        if isinstance(data, Dataset):
            device = torch.device("cpu" if data.device == "cluster" else data.device)
        return _Inputs(
            formulas, data, params, keywords, tensors, device, home if tensors else device
        )

    def for_backward(self) -> "_Inputs":
        """Leave the tensors to autograd, which sees if they change, and copy all other arrays."""
        if not (torch.is_grad_enabled() and any(each.requires_grad for each in self.tensors)):
            return self._replace(tensors=())

        def copied(value: object) -> object:
            return value if isinstance(value, _Slot | Dataset) else snapshot(value)

        with self.queue():
            data, params = (_map(copied, x, isinstance(x, dict)) for x in (self.data, self.params))
            store = None
            if isinstance(data, Dataset) and data.streamed:
                held, _, variables, values, _, scope = self.call()
                with scope as settings:
                    bound = bind(held, data._open(), values, variables, settings)
                    store = data._open().snapshot(bound.column_indices)
        return self._replace(tensors=(), data=data, params=params, store=store)

    def filled(self, given: object) -> object:
        """Return `data` or `params` with its tensors, which are detached."""

        def fill(value: object) -> object:
            return self.tensors[value.index].detach() if isinstance(value, _Slot) else value

        return _map(fill, given, isinstance(given, dict))

    def learnt(self, given: object) -> dict[Any, int]:
        """Return the indices of the tensors in `data` or `params` that need gradients, by key."""
        items = given.items() if isinstance(given, dict) else [(None, given)]
        slots = {key: value.index for key, value in items if isinstance(value, _Slot)}
        return {key: index for key, index in slots.items() if self.tensors[index].requires_grad}

    @contextlib.contextmanager
    def queue(self) -> Iterator[None]:
        """Make the calls inside queue their work on PyTorch's current stream, if on a GPU."""
        if self.device.type != "cuda":
            yield
            return
        with torch.cuda.device(self.device), streams.using(torch.cuda.current_stream(), wait=False):
            yield

    def all_keywords(self) -> Any:
        device = None if isinstance(self.data, Dataset) else self.device
        return self.keywords | {"params": self.filled(self.params), "device": device}

    def call(self) -> Call:
        return Call.of("evaluate", self.formulas, self.filled(self.data), self.all_keywords())

    def run(self, function: Callable[..., Any], **keywords: object) -> list[Tensor]:
        """Call one of ptxexpr's functions, and return its results as tensors."""
        with self.queue():
            found = function(
                self.formulas, self.filled(self.data), **self.all_keywords(), **keywords
            )
        return [_to_tensor(each) for each in (found if isinstance(found, tuple) else [found])]

    def attach(self, result: Tensor, backward: _Backward) -> Tensor:
        """Put a result in autograd's graph."""
        attached: Tensor = _Node.apply([result.to(self.home)], backward, *self.tensors)
        return attached


class _Slot(NamedTuple):
    index: int  # type: ignore[assignment]


class _Node(torch.autograd.Function):  # type: ignore[misc]
    """Gives a result that is already computed its backward pass.

    Computing it in `forward` would turn grad mode off, and with it the error that NumPy gets for a
    tensor that requires grad in some place where no gradient can follow, such as a list.
    """

    @staticmethod
    def forward(ctx: Any, result: list[Tensor], backward: _Backward, *tensors: Tensor) -> Tensor:
        ctx.pull_back = backward
        ctx.save_for_backward(*tensors)
        return result.pop()

    @staticmethod
    @_uncompiled
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        # `once_differentiable` would treat the gradient as a constant if the cotangent is one.
        if torch.is_grad_enabled():
            raise PtxExprError(
                "ptxexpr has no second derivatives, so it cannot take create_graph=True; to train "
                "on a derivative, evaluate it as a formula of its own, such as sympy's diff gives"
            )
        needed = zip(ctx.saved_tensors, ctx.needs_input_grad[2:], strict=True)
        tensors = [tensor.detach().requires_grad_(is_needed) for tensor, is_needed in needed]
        pairs = zip(ctx.pull_back(cotangent, tensors), tensors, strict=True)
        return None, None, *(None if found is None else found.to(like) for found, like in pairs)


def _pull_back(inputs: _Inputs, cotangent: Tensor, tensors: Sequence[Tensor]) -> list[Any]:
    """Return the gradients of `evaluate`'s tensors."""
    gradients = [torch.zeros_like(each) if each.requires_grad else None for each in tensors]
    if not cotangent.numel():
        return gradients
    inputs = inputs._replace(tensors=tensors, keywords=inputs.keywords | {"dtype": cotangent.dtype})
    data: Any = inputs.filled(inputs.data)
    learnt, params = inputs.learnt(inputs.data), inputs.learnt(inputs.params)
    if isinstance(data, dict):  # in which a number would be taken for a parameter
        data |= {key: torch.atleast_1d(data[key]) for key in learnt}
        keys = [key for key in data if options.name_of(key) is not None]
        wanted = {column: learnt[key] for column, key in enumerate(keys) if key in learnt}
    else:
        count = math.prod(data.shape[1:]) if learnt else 0
        wanted = dict.fromkeys(range(count), learnt.get(None, 0))

    with inputs.queue():
        held, many, variables, values, _, scope = inputs.call()
        held = held.with_parameters(values) if params else held
        width = tensors[params[None]].shape[-1] if None in params else len(held.named or ())
        flat = cotangent.to(inputs.device).resolve_neg().reshape(held.count, -1)
        with scope as settings:
            source = inputs.store or (data._open() if isinstance(data, Dataset) else data)
            given = to_array(flat, "the cotangent"), width if params else 0, wanted
            product = vjp(held, source, values, variables, settings, *given)

    for key, index in params.items():
        by_parameter = _to_tensor(public(product.by_parameter))
        gradients[index] = _parameter_gradient(held, key, by_parameter, tensors[index])
    by_column = _to_tensor(public(product.by_column))[:, : flat.shape[1]] if product.columns else ()
    for column, sums in zip(product.columns, by_column, strict=True):
        gradient: Tensor = gradients[wanted[column]]
        if not isinstance(data, dict) and gradient.ndim == 2:
            gradient = gradient[:, column]
        gradient.copy_(sums.reshape(cotangent.shape[many:]).sum_to_size(gradient.shape))
    return gradients


def _score_dataset(inputs: _Inputs, how: dict[str, object]) -> Tensor:
    """Take the scores' gradients along with them, if those will be wanted."""
    learnt = inputs.learnt(inputs.params)
    if not (learnt and torch.is_grad_enabled()):
        [values] = inputs.run(scores.score, **how)
        return inputs.attach(values, lambda *_: ())
    values, derivatives = inputs.run(autodiff.gradient, return_score=True, **how)
    with inputs.queue():
        call = inputs.call()
        held = call.formulas.with_parameters(call.params)
    is_finite = values.isfinite().reshape(held.count, 1)
    derivatives = torch.atleast_2d(derivatives)

    def backward(cotangent: Tensor, tensors: Sequence[Tensor]) -> list[Tensor | None]:
        factors = cotangent.to(derivatives.device).reshape(held.count, 1)
        products = torch.where(is_finite & (factors != 0), factors * derivatives, 0)
        found = {
            i: _parameter_gradient(held, key, products, tensors[i]) for key, i in learnt.items()
        }
        return [found.get(index) for index in range(len(tensors))]

    return inputs.attach(values, backward)


def _parameter_gradient(held: Formulas, key: object, by_parameter: Tensor, like: Tensor) -> Tensor:
    """Take the gradient of `params`, or of its entry for a key, from (formulas, parameters)."""
    name, named = options.name_of(key), held.named or ()
    if name is None:  # an array, which may be wider than any formula needs
        padding = like.shape[-1] - by_parameter.shape[1]
        return torch.nn.functional.pad(by_parameter, (0, padding)).sum_to_size(like.shape)
    if isinstance(held, FreeFormulas) and not held.is_shared:
        is_own = torch.from_numpy(held.table == held.index(name)).to(by_parameter.device)
        return torch.where(is_own, by_parameter, 0).sum(1).sum_to_size(like.shape)
    if name in named:
        return by_parameter[:, named.index(name)].sum_to_size(like.shape)
    if name in held.source.program.variables:
        raise OptionError(f"{name!r} requires grad, so it must be among the declared parameters")
    return torch.zeros_like(like)


def _map(function: Callable[[object], object], given: Any, is_mapping: bool) -> object:
    return {key: function(each) for key, each in given.items()} if is_mapping else function(given)


def _to_tensor(array: object) -> Tensor:
    """Share an array's memory. The current stream follows any work that is queued on it."""
    if isinstance(array, DeviceArray):
        return torch.from_dlpack(array)
    return torch.from_numpy(np.asarray(array))
