"""Line charts on two logarithmic axes. The same points always give the same bytes."""

import math
from collections.abc import Callable, Iterator, Sequence
from html import escape
from typing import NamedTuple

_WIDTH, _HEIGHT = 760, 400
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 570, 52, 352  # of the axes
# There is no background, and this grey has enough contrast with both white and near black.
_INK = "#78828c"


class Line(NamedTuple):
    label: str
    colour: str
    dashed: bool
    points: Sequence[tuple[float, float]]


def chart(title: str, subtitle: str, x_label: str, y_label: str, lines: Sequence[Line]) -> str:
    """Each x that has a point gets a tick, as does each power of 10 of y."""
    xs, ys = (sorted({p[axis] for line in lines for p in line.points}) for axis in (0, 1))
    low = math.floor(math.log10(ys[0]))
    powers = range(low, max(math.ceil(math.log10(ys[-1])), low + 1) + 1)
    across = _scale(xs[0] / 1.4, xs[-1] * 1.4, _LEFT, _RIGHT)
    up = _scale(10.0 ** powers[0], 10.0 ** powers[-1], _BOTTOM, _TOP)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" '
        f'viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="sans-serif" font-size="12" fill="{_INK}">',
        f"<title>{escape(title)}</title>",
        _text(_LEFT, 18, title, 'font-size="15" font-weight="bold"'),
        _text(_LEFT, 36, subtitle),
        _text((_LEFT + _RIGHT) / 2, _HEIGHT - 10, x_label, 'text-anchor="middle"'),
        _text(-(_TOP + _BOTTOM) / 2, 14, y_label, 'text-anchor="middle" transform="rotate(-90)"'),
    ]
    for x in xs:
        parts.append(_rule(f"M{across(x):.1f} {_TOP}V{_BOTTOM}"))
        parts.append(_text(across(x), _BOTTOM + 18, f"{x:,}", 'text-anchor="middle"'))
    for power in powers:
        y, label = up(10.0**power), f"{10.0**power:,g}" if abs(power) < 5 else f"1e{power}"
        parts.append(_rule(f"M{_LEFT} {y:.1f}H{_RIGHT}"))
        parts.append(_text(_LEFT - 6, y + 4, label, 'text-anchor="end"'))
    for place, line in enumerate(lines):
        parts += _draw(line, [(across(x), up(y)) for x, y in line.points], _TOP + 8 + 22 * place)
    return "\n".join([*parts, "</svg>\n"])


def _scale(low: float, high: float, start: int, end: int) -> Callable[[float], float]:
    return lambda value: start + (end - start) * math.log(value / low) / math.log(high / low)


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}'.rstrip() + f">{escape(words)}</text>"


def _rule(path: str) -> str:
    return f'<path d="{path}" stroke="{_INK}" stroke-opacity="0.25"/>'


def _draw(line: Line, points: Sequence[tuple[float, float]], key: int) -> Iterator[str]:
    """The line, and its entry in the legend at the height `key`."""
    path = "L".join(f"{x:.1f} {y:.1f}" for x, y in points) + f"M{_RIGHT + 12} {key}h24"
    dashes = ' stroke-dasharray="6 3"' * line.dashed
    yield f'<path d="M{path}" fill="none" stroke="{line.colour}" stroke-width="2"{dashes}/>'
    for x, y in points:
        yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{line.colour}"/>'
    yield _text(_RIGHT + 42, key + 4, line.label)
