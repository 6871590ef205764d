"""Transformations that learn from the training data: scale, poly, splines, Legendre.

Each takes the column, a `learnt` dict that it fills on first use, and its arguments in R's order.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.polynomial.legendre import legvander

from sparsemme.arrays import Floats
from sparsemme.linalg.machine import reserve
from sparsemme.model.data import Matrix

MAX_COLUMNS = 200


def _whole(value: Any, what: str, least: int, rows: int) -> int:
    if np.ndim(value) or not least <= value <= MAX_COLUMNS or value != int(value):
        raise ValueError(f"{what} must be a whole number from {least} to {MAX_COLUMNS}")
    reserve(16.0 * rows * value, f"a basis of {value:g} columns")
    return int(value)


def _numbered(values: Floats, first: int = 1) -> Matrix:
    count = values.shape[1]
    return Matrix(values, [str(first + j) for j in range(count)] if count > 1 else [""])


def _observed(x: Floats) -> Floats:
    seen = x[~np.isnan(x)]
    if len(seen) == 0 or seen.min() == seen.max():
        raise ValueError("the column does not vary")
    return seen


def scale(x: Floats, learnt: dict[str, Any], center: Any = True, scale: Any = True) -> Floats:
    if not learnt:
        seen = _observed(x)
        learnt["center"] = float(seen.mean() if center is True else center)
        spread = float(np.sqrt(((seen - learnt["center"]) ** 2).sum() / (len(seen) - 1)))
        if isinstance(scale, bool):
            scale = spread if scale else 1.0
        learnt["scale"] = float(scale)
    return np.asarray((x - learnt["center"]) / learnt["scale"])


def poly(x: Floats, learnt: dict[str, Any], degree: Any = 1, *, raw: Any = False) -> Matrix:
    """Polynomials that are orthonormal over the training rows, by their three-term recurrence."""
    degree = _whole(degree, "the degree", 1, len(x))
    if raw:
        return _numbered(x[:, None] ** np.arange(1, degree + 1))
    training, seen = not learnt, ~np.isnan(x)
    if training:
        if len(np.unique(_observed(x))) <= degree:
            raise ValueError("the degree must be less than the number of distinct values")
        learnt.update(mean=float(x[seen].mean()), shifts=[], norms=[float(seen.sum()) ** 0.5])
    x = x - learnt["mean"]
    shifts, norms = learnt["shifts"], learnt["norms"]
    columns = [np.zeros(len(x)), np.full(len(x), 1 / norms[0])]
    for j in range(degree):
        if training:
            shifts.append(float(x[seen] @ columns[-1][seen] ** 2))
        following = (x - shifts[j]) * columns[-1] - norms[j] * columns[-2]
        if training:
            norms.append(float(np.linalg.norm(following[seen])))
        columns.append(following / norms[j + 1])
    return _numbered(np.column_stack(columns[2:]))


def legendre(
    x: Floats, learnt: dict[str, Any], degree: Any, lower: Any = None, upper: Any = None
) -> Matrix:
    """sqrt(k + 1/2) P_k for k = 0..degree, with lower..upper (the data's range) mapped to -1..1."""
    degree = _whole(degree, "the degree", 1, len(x))
    if not learnt:
        learnt["lower"] = float(_observed(x).min() if lower is None else lower)
        learnt["upper"] = float(_observed(x).max() if upper is None else upper)
    if not learnt["lower"] < learnt["upper"]:
        raise ValueError("lower must be less than upper")
    unit = 2 * (x - learnt["lower"]) / (learnt["upper"] - learnt["lower"]) - 1
    values = legvander(unit, degree) * np.sqrt(np.arange(degree + 1) + 0.5)
    return _numbered(values, first=0)


def _spline(
    x: Floats, learnt: dict[str, Any], degree: int, inner: int, knots: Any, ends: Any
) -> Any:
    """The B-splines on given knots, or on `inner` quantiles of the values between the ends."""
    from scipy.interpolate import BSpline

    if not learnt:
        seen = _observed(x)
        low, high = (seen.min(), seen.max()) if ends is None else sorted(ends)
        if knots is None:
            inside = seen[(seen >= low) & (seen <= high)]
            knots = np.quantile(inside, np.linspace(0, 1, inner + 2)[1:-1])
            # As R does, move knots that ties put on an end an eighth of the way to the next.
            free = knots[(knots > low) & (knots < high)]
            if len(free):
                knots[knots == low] = low + (free.min() - low) / 8
                knots[knots == high] = high - (high - free.max()) / 8
        knots = np.sort(np.atleast_1d(knots))
        _whole(len(knots), "the number of knots", 0, len(x))
        if len(knots) and not low < knots[0] <= knots[-1] < high:
            raise ValueError(f"the knots must lie strictly between {low:g} and {high:g}")
        padded = [low] * (degree + 1) + list(knots) + [high] * (degree + 1)
        learnt["knots"] = [float(knot) for knot in padded]
    return BSpline(learnt["knots"], np.eye(len(learnt["knots"]) - degree - 1), degree)


def bs(
    x: Floats,
    learnt: dict[str, Any],
    df: Any = None,
    knots: Any = None,
    degree: Any = 3,
    intercept: Any = False,
    boundary_knots: Any = None,
) -> Matrix:
    degree = _whole(degree, "the degree", 1, len(x))
    least = degree + bool(intercept)
    inner = 0 if df is None else _whole(df, "df", least, len(x)) - least
    values = _spline(x, learnt, degree, inner, knots, boundary_knots)(x)
    return _numbered(values if intercept else values[:, 1:])


def ns(
    x: Floats,
    learnt: dict[str, Any],
    df: Any = None,
    knots: Any = None,
    intercept: Any = False,
    boundary_knots: Any = None,
) -> Matrix:
    """The cubic splines with no curvature at the ends, and straight beyond them."""
    least = 1 + bool(intercept)
    inner = 0 if df is None else _whole(df, "df", least, len(x)) - least
    spline = _spline(x, learnt, 3, inner, knots, boundary_knots)
    ends = spline.t[[0, -1]]
    first = 0 if intercept else 1
    inside = x.clip(*ends)
    values = spline(inside) + (x - inside)[:, None] * spline(inside, nu=1)
    straight = np.linalg.qr(spline(ends, nu=2)[:, first:].T, mode="complete")[0][:, 2:]
    return _numbered(values[:, first:] @ straight)
