"""The shared keywords, which are declared once."""

import inspect
import pydoc

import pytest

import ptxexpr as px

FIXED = ["variables", "parameters", "dialect", "dtype", "device", "engine", "fast_math"]
PER_CALL = ["params", "out", "stream", "memory_budget", "progress"]
DEFAULTS = {"engine": "auto", "fast_math": False, "progress": False}
FUNCTIONS = [px.evaluate, px.score, px.jacobian, px.gradient, px.fit]


@pytest.mark.parametrize(
    ("function", "names"),
    [
        *((function, FIXED + PER_CALL) for function in FUNCTIONS),
        (px.compile, FIXED),
        (px.CompiledFormula.__call__, PER_CALL),
    ],
)
def test_help_shows_them(function, names):
    parameters, text = inspect.signature(function).parameters, pydoc.render_doc(function)
    assert "keywords" not in parameters
    for name in names:
        assert parameters[name].kind is inspect.Parameter.KEYWORD_ONLY
        assert parameters[name].default == DEFAULTS.get(name)
        assert f"    {name}: " in text


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_misspelt_one_is_refused(function):
    message = rf"{function.__name__}\(\) got an unexpected keyword argument 'dtpye'"
    with pytest.raises(TypeError, match=message):
        function("1.5*x", px.Dataset([1.0], [2.0], device="cpu"), dtpye="float32")


def test_each_belongs_to_compiling_or_to_a_call():
    with pytest.raises(TypeError, match="'out'"):
        px.compile("x", out=None)
    with pytest.raises(TypeError, match="'dtype'"):
        px.compile("x")([1.0], dtype="float32")
