"""Structures that are a correlation matrix times one variance, or times a deviation each."""

from __future__ import annotations

from abc import abstractmethod

import numpy as np

from sparsemme.arrays import Floats, Ints
from sparsemme.covariance.base import Cone, Interval, Structure


class Correlated(Structure):
    """A subclass gives the correlation between positions at `times`, its bounds and its start."""

    def __init__(self, times: Floats, common: bool) -> None:
        self.size, self.times = len(times), times
        self.invariance = "scale" if common else "scales"
        self._scales = 1 if common else self.size
        scales = [Cone(1)] if common else [Interval(0.0, np.inf)] * self.size
        self.constraints = [*scales, *self.bounds()]

    @abstractmethod
    def bounds(self) -> list[Interval]: ...

    @abstractmethod
    def correlation(self, rho: Floats, i: Ints, j: Ints) -> Floats: ...

    def guess(self, correlation: float) -> list[float]:
        return [correlation]

    def reported(self, rho: Floats) -> dict[str, float]:
        return {"rho": rho[0]}

    def entries(self, phi: Floats, i: Ints, j: Ints) -> Floats:
        scale = phi[0] if self.invariance == "scale" else phi[i] * phi[j]
        return np.asarray(scale * self.correlation(phi[self._scales :], i, j))

    def start(self, variance: float, correlation: float) -> Floats:
        scale = variance if self.invariance == "scale" else variance**0.5
        return np.array([*[scale] * self._scales, *self.guess(correlation)])

    def named(self, phi: Floats) -> dict[str, float]:
        return self.reported(phi[self._scales :])

    def lags(self, i: Ints, j: Ints) -> Floats:
        return np.asarray(np.abs(self.times[i] - self.times[j]))


class CompoundSymmetry(Correlated):
    def bounds(self) -> list[Interval]:
        return [Interval(-1 / (self.size - 1), 1.0)]

    def correlation(self, rho: Floats, i: Ints, j: Ints) -> Floats:
        return np.where(i == j, 1.0, rho[0])

    def guess(self, correlation: float) -> list[float]:
        return [max(correlation, -0.5 / (self.size - 1))]


class Autoregressive(Correlated):
    """rho to the power of a whole-number lag."""

    markov = True

    def bounds(self) -> list[Interval]:
        return [Interval(-1.0, 1.0)]

    def correlation(self, rho: Floats, i: Ints, j: Ints) -> Floats:
        lags, sign = self.lags(i, j), -1.0 if rho[0].real < 0 else 1.0
        return np.asarray((sign * rho[0]) ** lags * sign**lags)  # a positive base keeps it analytic

    def guess(self, correlation: float) -> list[float]:
        gaps = np.diff(np.sort(self.times))
        sign = np.sign(correlation) if (gaps % 2).any() else 1.0
        return [sign * abs(correlation) ** (1 / np.median(gaps))]


class Continuous(Correlated):
    """exp(-rate * lag). The parameter is the logarithm of the rate, in typical gaps."""

    markov = True

    def __init__(self, times: Floats, common: bool, gap: float | None = None) -> None:
        self.gap = gap or float(np.median(np.diff(np.sort(times))))
        super().__init__(times, common)

    def bounds(self) -> list[Interval]:
        """Correlations within rounding of 1 at the longest lag, and of 0 at the shortest."""
        lags = np.diff(np.sort(self.times)) / self.gap
        return [Interval(np.log(1e-10 / lags.sum()), np.log(30 / lags.min()))]

    def correlation(self, rho: Floats, i: Ints, j: Ints) -> Floats:
        return np.asarray(np.exp(self.lags(i, j) * (-np.exp(rho[0]) / self.gap)))

    def guess(self, correlation: float) -> list[float]:
        return [float(np.log(-np.log(correlation if correlation > 0 else 0.9)))]

    def reported(self, rho: Floats) -> dict[str, float]:
        """The correlation a unit of time apart, and the lag at which it has fallen to 1 / e."""
        return {"rho": np.exp(-np.exp(rho[0]) / self.gap), "range": self.gap * np.exp(-rho[0])}


class Toeplitz(Correlated):
    """A correlation for each lag, from partial autocorrelations, which are free in -1..1."""

    def bounds(self) -> list[Interval]:
        return [Interval(-1.0, 1.0)] * int(np.ptp(self.times))

    def _by_lag(self, partial: Floats) -> Floats:
        """The Durbin-Levinson recursion."""
        by_lag, weights, variance = np.ones(len(partial) + 1, partial.dtype), partial[:0], 1.0
        for lag, value in enumerate(partial):
            by_lag[lag + 1] = weights @ by_lag[lag:0:-1] + value * variance
            weights = np.append(weights - value * weights[::-1], value)
            variance = variance * (1 - value**2)
        return by_lag

    def correlation(self, rho: Floats, i: Ints, j: Ints) -> Floats:
        return np.asarray(self._by_lag(rho)[self.lags(i, j).astype(int)])

    def guess(self, correlation: float) -> list[float]:
        return [correlation, *[0.0] * (len(self.bounds()) - 1)]

    def reported(self, rho: Floats) -> dict[str, float]:
        lags = np.unique(self.lags(*np.indices((self.size, self.size))).astype(int))[1:]
        return dict(zip([f"rho{lag}" for lag in lags], self._by_lag(rho)[lags], strict=True))


class AnyCorrelation(Correlated):
    """The inner products of unit vectors, each given by its angles."""

    def bounds(self) -> list[Interval]:
        return [Interval(-np.inf, np.inf)] * (self.size * (self.size - 1) // 2)

    def correlation(self, rho: Floats, i: Ints, j: Ints) -> Floats:
        angles = np.zeros((self.size, self.size + 1), rho.dtype)
        angles[:, 0] = np.pi / 2
        angles[:, 1:][np.tril_indices(self.size, -1)] = rho
        vectors = np.cos(angles[:, 1:]) * np.sin(angles[:, :-1]).cumprod(axis=1)
        return np.asarray((vectors @ vectors.T)[i, j])

    def guess(self, correlation: float) -> list[float]:
        return [float(np.arccos(correlation / 2))] * len(self.bounds())

    def reported(self, rho: Floats) -> dict[str, float]:
        return {}
