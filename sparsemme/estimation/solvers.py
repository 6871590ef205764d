"""The choice of solver for a problem."""

from __future__ import annotations

from sparsemme.equations.direct import Direct, Sketch
from sparsemme.equations.iterative import Iterative
from sparsemme.equations.system import System
from sparsemme.errors import InputError
from sparsemme.estimation.problem import Problem
from sparsemme.linalg import team
from sparsemme.linalg.cholmod import CholmodFactor
from sparsemme.linalg.factor import Factor
from sparsemme.linalg.graph import Tree
from sparsemme.linalg.machine import memory_limit
from sparsemme.linalg.symbolic import forecast

SOLVERS = ("auto", "direct", "cholmod", "iterative")
AFFORDABLE = 1e13  # flops of one factorisation: minutes on a workstation
SMALL = 300  # equations, which are factored without asking about memory
HOPELESS = 5e6  # equations of related animals, whose ordering alone would outlast iterating


def system_for(problem: Problem, solver: str) -> System:
    """The automatic choice factors whenever the forecast of memory and flops allows."""
    design, units, precision = problem.design, problem.units, problem.precision()
    implicit = any(prior.implicit for prior in design.priors)
    shared, factoring = team.current.get().size > 1, solver in ("direct", "cholmod")
    if shared and factoring:
        raise InputError(f"solver {solver!r} runs in one process; under mpiexec use 'iterative'")
    if implicit and factoring:
        raise InputError(
            "an APY inverse this large is never formed, so it needs solver='iterative'"
        )
    related = any(not prior.identity for prior in design.priors)
    hopeless = implicit or shared or (related and design.size > HOPELESS)
    if factoring or (solver == "auto" and not hopeless):
        sketch = Sketch(design, precision, CholmodFactor if solver == "cholmod" else Factor)
        if factoring or design.size < SMALL or _affordable(sketch.ordered[1]):
            return Direct(sketch)
        del sketch
    return Iterative(design, precision, None if units is None else units.unit)


def _affordable(tree: Tree) -> bool:
    return tree.flops < AFFORDABLE and forecast(tree) < memory_limit() / 1.5
