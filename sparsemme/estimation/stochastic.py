"""REML without a factor. The trace in the gradient is the mean of its data part over responses
simulated from the model, with random signs in place of normals, which cancels most of the noise.
The same signs are used at every iterate, so the iteration is deterministic for a seed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from sparsemme.arrays import Floats
from sparsemme.equations.iterative import LANES, Iterative
from sparsemme.errors import InputError
from sparsemme.estimation.criterion import Criterion, Point, Solution
from sparsemme.estimation.optimise import Search
from sparsemme.estimation.problem import Problem
from sparsemme.estimation.step import Quadratic
from sparsemme.linalg.dense import pseudo_inverse
from sparsemme.linalg.machine import in_parallel

ACCURACY = 5e-5  # in each effect's own standard deviations; half of what is promised
ROUGH = 3e-3  # the same for the simulated responses
GOAL = 1 / 14  # the Monte Carlo error, as a share of each standard error
MOST_PROBES = 256
SETTLED = 2e-4  # a predicted gain at which the next step is within 0.02 standard errors
NEAR = 0.05  # a relative change in phi that hardly changes how the probes differ
KEPT_ENTRIES = 1e8  # of earlier solutions, which start the next ones

Colour = Callable[[Floats], Floats]


class MonteCarlo(Criterion):
    """The criterion's derivatives, and no value."""

    floor = 1e-6  # an iterative solution cannot resolve a smaller variance ratio
    stationary = False
    system: Iterative

    def __init__(
        self, problem: Problem, system: Iterative, colours: Sequence[Colour | None], seed: int
    ) -> None:
        super().__init__(problem, system)
        self.colours, self.seed, self.probes = colours, seed, LANES
        self.guess: Floats | None = None  # x, from which the next solve starts
        self.samples = np.empty((0, 0))  # each probe's trace
        self._anchor: tuple[Floats, list[Floats]] | None = None  # phi, and the first probes there
        self._later: list[list[Floats]] = []
        self._kept: dict[int, tuple[Floats, Floats | None]] = {}

    def _unit(self, scale: float) -> float:
        """The size in v of one standard deviation of an effect."""
        return math.sqrt(scale / max([1, *(len(root) for root in self.system.roots)]))

    def effects(self, side: Floats, scale: float) -> Floats:
        roots, start = self.system.roots, None
        if self.guess is not None:
            start = self.design.rotate(self.guess[None], [np.linalg.inv(root).T for root in roots])
        v = self.system.iterate(side, ACCURACY * self._unit(scale), start)
        self.guess = self.design.rotate(v, [root.T for root in roots])[0]
        return v

    def value(self, solution: Solution, profiled: bool = False) -> float:
        return math.nan

    def _trace(self, solution: Solution) -> tuple[Floats, list[Floats]]:
        """Near where the later probes were solved, their traces move as the first ones' do."""
        first, here = self._probe(solution, 0), solution.phi
        if self._anchor is None or not self._is_near(self._anchor[0], here):
            self._anchor, self._later = (here, first), []
        moved = [
            np.mean(now, axis=0) - np.mean(then, axis=0)
            for now, then in zip(first, self._anchor[1], strict=True)
        ]
        for low in range(LANES * (1 + len(self._later)), self.probes, LANES):
            batch = self._probe(solution, low)
            self._later.append([own - shift for own, shift in zip(batch, moved, strict=True)])
        self.samples, *matrices = (
            np.concatenate([own, *(batch[i] + moved[i] for batch in self._later)])
            for i, own in enumerate(first)
        )
        return self.samples.mean(axis=0), [own.mean(axis=0) for own in matrices]

    def _is_near(self, one: Floats, two: Floats) -> bool:
        return bool((np.abs(one - two) <= NEAR * np.abs(one)).all())

    def _probe(self, solution: Solution, low: int) -> list[Floats]:
        """What `_trace` returns, as each of LANES probes would have it."""
        design, system, roots, sd = self.design, self.system, solution.roots, solution.scale**0.5
        transposed, probes = [root.T for root in roots], range(low, low + LANES)
        x = design.rotate(sd * self._draw_effects(probes), transposed)
        start, pushed = self._kept.get(low, (None, None))

        def noise(probe: int) -> Floats:
            return self._signs(probe, 0, (1, design.rows))

        def sums(probe: int) -> Floats:
            return design.transposed_times(noise(probe))

        if solution.residual is not None:
            e = np.array([solution.residual.colour(noise(probe)[0]) for probe in probes])
            pushed = design.transposed_times(system.weighted(e))
        elif pushed is None:
            pushed = np.vstack(in_parallel(sums, probes, design.rows))
        faintest = min([1.0, *(10 * float(np.linalg.norm(root, axis=0).min()) for root in roots)])
        side = design.rotate(system.cross_product(x) + sd * pushed, roots)
        v = system.iterate(side, ROUGH * faintest * self._unit(solution.scale), start)
        if 2 * probes.stop * design.size < KEPT_ENTRIES:
            self._kept[low] = v, pushed
        if solution.residual is None:
            found = [self._one_trace(solution, own, None) for own in v]
        else:
            errors = e + design.times(x - design.rotate(v, transposed))
            found = [self._one_trace(solution, *own) for own in zip(v, errors, strict=True)]
        return [np.array(own) for own in zip(*found, strict=True)]

    def _one_trace(self, solution: Solution, v: Floats, e: Floats | None) -> list[Floats]:
        """From one probe's solution and residuals. A lone residual variance takes what the terms
        leave of the degrees of freedom."""
        trace, matrices = self._data(replace(solution, e=e), self.scores(v, solution.roots))
        if e is None:
            pairs = zip(matrices, solution.roots, strict=True)
            used = sum(float(np.vdot(matrix @ root, root)) for matrix, root in pairs)
            trace[self.problem.slices[-1]] = self.problem.degrees / solution.scale - used
        return [trace, *matrices]

    def _draw_effects(self, probes: range) -> Floats:
        """A row of v for each probe, with each term's covariance K (x) I."""
        v = np.zeros((len(probes), self.design.size))
        for row, probe in zip(v, probes, strict=True):
            for term, colour in enumerate(self.colours):
                mine = self.design.block(row, term)
                signs = self._signs(probe, term + 1, mine.shape)
                mine[...] = signs if colour is None else colour(signs)
        return v

    def _signs(self, probe: int, part: int, shape: tuple[int, ...]) -> Floats:
        bits = np.random.default_rng([self.seed, probe, part]).integers(0, 2, shape, bool)
        return np.asarray(2 * bits.view(np.int8) - 1, float)


def maximise(search: Search, start: Floats) -> tuple[Point, bool, Floats]:
    """The estimates; whether they settled; and rows whose outer products sum to their Monte Carlo
    covariance. Probes are added until that is small beside the sampling covariance."""
    criterion, space, phi = search.criterion, search.space, start
    assert isinstance(criterion, MonteCarlo)
    if space.size and not criterion.problem.restricted:
        raise InputError("without a factor, variances can be estimated only by REML")
    share, last = 1.0, math.inf
    for _ in range(search.max_iterations + 1):
        point = criterion.evaluate(phi)
        assert point is not None
        if space.size == 0:
            search.record(point, 0.0)
            return point, criterion.system.converged, np.empty((0, 0))
        step = Quadratic(space, point, None, criterion.design.rows).step()
        search.record(point, step.gain)
        basis = space.face(replace(point, estimate=step.phi)).basis
        inverse = basis @ pseudo_inverse(basis.T @ point.information @ basis)[0] @ basis.T
        count = criterion.probes
        errors = (criterion.samples - point.trace) @ inverse / (count * (count - 1)) ** 0.5
        worst = float(np.max((errors**2).sum(axis=0) / (2 * inverse.diagonal() + 1e-300)))
        wanted = min(MOST_PROBES, 4 * count, LANES * math.ceil(count * worst / GOAL**2 / LANES))
        if step.gain < 100 and wanted > count:
            criterion.probes, share, last = wanted, 1.0, math.inf
        elif step.gain < 100 * SETTLED and step.gain**2 < SETTLED * min(last, 1.0):
            # The next gain would be smaller by the same ratio again, so this step is the last.
            point = replace(point, solution=criterion.solve(step.phi), estimate=step.phi)
            return point, criterion.system.converged, errors
        else:  # with no likelihood to check a step by, a gain that fails to fall shortens it
            share, last = share / 2 if step.gain > last else min(1.0, 1.5 * share), step.gain
        phi = phi + share * (step.phi - phi)
    assert point is not None
    return replace(point, solution=criterion.solve(point.phi)), False, errors
