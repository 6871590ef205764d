"""Whether one model is a special case of another, judged by its matrices and not by its names."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from sparsemme.arrays import Floats, Ints
from sparsemme.estimation.space import Space
from sparsemme.model.model import Model
from sparsemme.relationships.labels import Categories

ROUNDING = 1e-6


def nested(small: Model, large: Model) -> bool:
    """Whether the larger model can have any mean and any covariance that the smaller can."""
    order = _matching_rows(small, large)
    return _spans_means(small, large, order) and _spans_covariances(small, large, order)


def _matching_rows(small: Model, large: Model) -> Ints:
    """The larger's row for each of the smaller's. Rows alike in every column are exchangeable."""
    order = np.arange(len(small.response))
    if np.array_equal(small.response, large.response):
        return order
    used = {*small.specification.columns()[0], *large.specification.columns()[0]}
    names = sorted(used & small.table.columns.keys() & large.table.columns.keys())

    def ranked(model: Model) -> Ints:
        values = map(model.table.value, names)
        keys = [v.used().codes if isinstance(v, Categories) else v for v in values]
        keys = [model.stack.gather([key] * len(model.fixed)) for key in keys]
        return np.asarray(np.lexsort([*keys, model.response]))

    order[ranked(small)] = ranked(large)
    return order


def _spans_means(small: Model, large: Model, order: Ints) -> bool:
    """The larger's least-squares residual is orthogonal to its X. It must be so to the smaller's X
    too, and to the difference of their residuals, which holds that of their offsets."""
    design = small.problem.design
    residual = (large.problem.y / large.row_scale)[order] * small.row_scale
    weights = 1.0 if small.weights is None else small.weights
    weighted = residual * weights / small.row_scale**2
    overlaps = np.append(
        design.transposed_times(weighted[None])[0, design.random_size :],
        weighted @ (small.problem.y - residual),
    )
    return bool(np.abs(overlaps).max() < ROUNDING * design.rows**0.5 * np.linalg.norm(weighted))


def _spans_covariances(small: Model, large: Model, order: Ints) -> bool:
    """Whether some parameters of the larger give the V z that arbitrary ones of the smaller give,
    for a random z. Random sums over the rows keep that least-squares problem small."""
    from scipy.optimize import least_squares

    random = np.random.default_rng(0)
    space = Space(large.problem.structures)
    z, mix = random.standard_normal((2, len(order))) * large.row_scale
    bucket = random.integers(2 * space.size + 50, size=len(order))
    arbitrary = small.problem.start()
    arbitrary += random.uniform(0.5, 1, len(arbitrary)) * (0.02 - 0.2 * arbitrary)
    wanted = np.bincount(bucket[order], mix[order] * _times_covariance(small, z[order])(arbitrary))
    size = np.linalg.norm(wanted)
    product = _times_covariance(large, z)
    found = least_squares(
        lambda phi: (np.bincount(bucket, mix * product(phi)) - wanted) / size,
        large.problem.start(),
        bounds=(np.where(space.open | space.interval, space.lower, -np.inf), space.upper),
        xtol=1e-12,
        gtol=1e-15,
        ftol=1e-6,
        max_nfev=100,
    )
    return bool(np.linalg.norm(found.fun) < ROUNDING)


def _times_covariance(model: Model, z: Floats) -> Callable[[Floats], Floats]:
    """V z as a function of phi, in the user's units."""
    problem, design = model.problem, model.problem.design
    z = z / model.row_scale
    sums = design.transposed_times(z[None])
    sums[:, design.random_size :] = 0.0
    for term, name in enumerate(model.bases):
        if name in model.related:
            mine = design.block(sums[0], term)
            mine[...] = model.related[name].times(mine)

    def product(phi: Floats) -> Floats:
        structure, own = problem.structures[-1], phi[problem.slices[-1]]
        if problem.units is None:
            result = structure.matrix(own)[0] * z
        else:
            result = problem.units.times(structure, own, z)
        result += design.times(design.rotate(sums, problem.matrices(phi)))[0]
        return np.asarray(result / model.row_scale)

    return product
