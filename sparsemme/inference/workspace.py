"""A fitted model's solver, lent to one caller at a time and rebuilt after a fork or a pickle."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from sparsemme.control import Control
from sparsemme.equations.direct import Direct
from sparsemme.equations.system import System
from sparsemme.errors import InputError
from sparsemme.estimation.criterion import Criterion, Point
from sparsemme.estimation.solvers import system_for
from sparsemme.linalg import team
from sparsemme.linalg.machine import limits
from sparsemme.model.model import Model


class KeptSolver:
    """Owns the solver's workspace, which holds a factor or an inverse but never both."""

    def __init__(self, model: Model, criterion: Criterion, point: Point, control: Control) -> None:
        self.model, self.problem, self.point = model, model.problem, point
        self.solver, self.cost = criterion.system.name, criterion.system.cost
        self.control = replace(
            control, progress=False, start=None, checkpoint=None, warm_start=None
        )
        self.exact = isinstance(criterion.system, Direct)
        self._criterion = criterion if self.exact else None  # else quick to rebuild, and large
        self._shared = team.current.get().size > 1  # the other ranks have since gone
        self._lock, self._process = threading.RLock(), os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_criterion": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.RLock(), _process=os.getpid())

    def _recover_from_fork(self) -> None:
        """A thread that held the lock is gone, and may have left the workspace half written."""
        if not self._lock.acquire(blocking=False):
            self._criterion = None
        self._lock, self._process = threading.RLock(), os.getpid()

    @contextmanager
    def workspace(self) -> Iterator[Criterion]:
        """The criterion, for one caller at a time."""
        if self._process != os.getpid():
            self._recover_from_fork()
        with self._lock, limits(self.control.threads, self.control.memory_limit):
            if self._criterion is None:
                self._criterion = Criterion(self.problem, system_for(self.problem, self.solver))
            yield self._criterion

    def require_factor(self) -> None:
        if not self.exact:
            raise InputError(
                "this needs the equations' factor, and the fit was iterative; use solver='direct'"
            )

    @contextmanager
    def borrowed(self) -> Iterator[Criterion]:
        """The workspace for another criterion's use, after which nothing in it is trusted."""
        self.require_factor()
        with self.workspace() as criterion:
            try:
                yield criterion
            finally:
                self._criterion = Criterion(self.problem, criterion.system)
                criterion.system.holds = "nothing"

    def _at_estimates(self, criterion: Criterion, holding: str) -> bool:
        system = criterion.system
        return system.holds == holding and np.array_equal(criterion.phi, self.point.phi)

    @contextmanager
    def factored(self) -> Iterator[System]:
        """The system, ready to solve at the estimates."""
        with self.workspace() as criterion:
            if not self._at_estimates(criterion, "factor"):
                criterion.prepare(self.point.phi)
            yield criterion.system

    @contextmanager
    def inverted(self, with_fixed: bool = True) -> Iterator[Direct]:
        """The system with its selected inverse, or that of the random block alone."""
        self.require_factor()
        with self.workspace() as criterion:
            system = criterion.direct
            if not self._at_estimates(criterion, "inverse" if with_fixed else "random inverse"):
                with self.factored():
                    if not with_fixed:
                        system.log_determinant(restricted=False)
                    system.invert(with_fixed)
            yield system
