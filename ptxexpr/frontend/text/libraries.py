"""Define what names such as np.sinc and torch.frac mean, which is what their libraries compute.

A name that is not listed is refused, even if an operator has it: np.max is no `max`.
"""

import math

# A form is an operator's name, or else a number of operands and a plain formula in a, b and c.
Form = str | tuple[int, str]


def _same(names: str) -> dict[str, list[Form]]:
    """Read a list of operators' names, in which `theirs=ours` renames one."""
    return {pair.partition("=")[0]: [pair.rpartition("=")[2]] for pair in names.split()}


_EVERYWHERE = _same(
    """sin cos tan sinh cosh tanh asin acos atan atan2 asinh acosh atanh sqrt exp expm1 exp2 log
    log1p log2 log10 pow hypot floor ceil trunc fmod copysign"""
)
_ARRAYS = _EVERYWHERE | _same(
    """arcsin=asin arccos=acos arctan=atan arctan2=atan2 arcsinh=asinh arccosh=acosh arctanh=atanh
    add subtract=sub multiply=mul divide=div true_divide=div floor_divide=floordiv remainder=mod
    negative=neg positive=re float_power=pow square abs absolute=abs sign round logaddexp heaviside
    minimum=min maximum=max where less=lt less_equal=le greater=gt greater_equal=ge not_equal=ne
    logical_and=and logical_or=or logical_xor=xor logical_not=not"""
)
_RADIANS: list[Form] = [(1, "a*(pi/180)")]
_DEGREES: list[Form] = [(1, "a*(180/pi)")]
_CLIP: list[Form] = ["clip", (2, "clip(a, b, inf)")]
_ARRAYS |= {
    "clip": _CLIP,
    "deg2rad": _RADIANS,
    "rad2deg": _DEGREES,
    "sinc": [(1, "sinc(a*pi)")],
    "reciprocal": [(1, "1/a")],
    "fmin": [(2, "where(b < a or a != a, b, a)")],
    "fmax": [(2, "where(b > a or a != a, b, a)")],
    "ones_like": [(1, "a**0")],  # which is 1 even for NaN
    "zeros_like": [(1, "a**0 - 1")],
}
_NUMPY = _ARRAYS | _same("power=pow mod cbrt fabs=abs rint=round around=round equal=eq")
_NUMPY |= {"radians": _RADIANS, "degrees": _DEGREES}
_JAX = dict(_NUMPY)
_JAX |= {  # these differ only in their slopes at a tie
    "clip": [(3, "min(max(a, b), c)"), (2, "max(a, b)")],
    "fmin": [(2, "where(a < b or b != b, a, b)")],
    "fmax": [(2, "where(a > b or b != b, a, b)")],
}
_MATH = _EVERYWHERE | _same("cbrt fabs=abs erf erfc gamma lgamma")
_MATH |= {
    "log": ["log", "logbase"],
    "hypot": ["hypot", (3, "hypot(hypot(a, b), c)")],
    "radians": _RADIANS,
    "degrees": _DEGREES,
}
_TORCH = _ARRAYS | _same(
    "sub mul div neg sigmoid erf erfc erfinv lgamma digamma lt le gt ge eq ne tensor=re"
)
_TORCH |= {
    "clamp": _CLIP,
    "relu": [(1, "clip(0, a, inf)")],  # whose slope at 0 is 0, where that of max is a half
    "rsqrt": [(1, "1/sqrt(a)")],
    "frac": [(1, "fmod(a, 1)")],
    # These two give 0 for NaN.
    "sign": [(1, "(a > 0) - (a < 0)")],
    "heaviside": [(2, "where(a == 0, b, a > 0)")],
}
LIBRARIES = {"math": _MATH, "torch": _TORCH, "np": _NUMPY, "numpy": _NUMPY}
LIBRARIES |= {"jnp": _JAX, "jax.numpy": _JAX}
CONSTANTS = {"pi": math.pi, "e": math.e, "inf": math.inf, "nan": math.nan}  # in each of them
# Every formula above, in the order of the parser's templates.
TEMPLATES = list(
    dict.fromkeys(
        form[1]
        for library in LIBRARIES.values()
        for forms in library.values()
        for form in forms
        if not isinstance(form, str)
    )
)
