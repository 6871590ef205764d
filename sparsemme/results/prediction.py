"""New rows as linear functions of the effects, in the training data's coding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import scipy.sparse

from sparsemme.arrays import Flags, Floats, Sparse
from sparsemme.errors import InputError, choose
from sparsemme.io.tables import Needs, as_table
from sparsemme.model.data import Table
from sparsemme.model.functions import Evaluator
from sparsemme.model.layout import RESIDUAL, Layout, grouping, nodes_of
from sparsemme.model.specification import Specification
from sparsemme.results.estimates import Estimates
from sparsemme.results.genetics import loadings
from sparsemme.results.intervals import cutoff

if TYPE_CHECKING:
    from sparsemme.results.fit import Fit


@dataclass(frozen=True)
class Rows:
    """Predictions of one trait: offset + fixed beta + sum of random u."""

    fixed: Sparse  # over every trait's columns of X
    random: dict[str, Sparse]
    offset: Floats
    unseen: Floats  # the variance of the effects of levels that the fit did not have
    valid: Flags  # complete, and estimable

    def mean(self, estimates: Estimates) -> Floats:
        total = self.offset + self.fixed @ np.concatenate(estimates.beta)
        for name, matrix in self.random.items():
            total += matrix @ estimates.effects[name].ravel()
        return np.where(self.valid, total, np.nan)


def estimable(rows: Sparse, probes: Floats) -> Flags:
    """Whether linear functions of one trait's beta are the same whichever columns are dropped."""
    if len(probes) == 0:
        return np.ones(rows.shape[0], bool)
    rounding = 1e-6 * (abs(rows) @ np.abs(probes).T)
    return np.asarray((np.abs(rows @ probes.T) <= rounding).all(axis=1))


def widen(rows: Sparse, layout: Layout, trait: int) -> Sparse:
    """Functions of one trait's columns of X as functions of all traits' columns."""
    sizes = [coding.size for coding in layout.codings]
    entries = (rows.data, rows.indices + sum(sizes[:trait]), rows.indptr)
    return scipy.sparse.csr_array(entries, shape=(rows.shape[0], sum(sizes)))


def new_rows(
    layout: Layout, estimates: Estimates, table: Table, trait: int, terms: list[str]
) -> Rows:
    evaluator = Evaluator(table, layout.learnt)
    formula, size = layout.formulas[trait], table.size
    shares = {n: s for n in terms for s in layout.term(n).shares if s.trait == trait}
    effects = [tuple(share.nodes) for share in shares.values()]
    coded = dict(layout.code(trait, evaluator, nodes_of([*formula.fixed, *effects])))
    offset = sum((evaluator.numbers(node) for node in formula.offsets), np.zeros(size))
    valid = ~np.isnan(offset)
    for node, value in coded.items():
        gap = value < 0 if value.dtype.kind == "i" else np.isnan(value)
        valid &= ~(gap.any(axis=1) if gap.ndim == 2 else gap)
        coded[node] = np.where(gap, 0, value) if gap.any() else value
    nodes = {}
    for name, share in shares.items():
        try:
            factors = [grouping(evaluator, own) for own in share.spec.members]
        except InputError as error:
            hint = f"to leave the term {name!r} out, give random=False or --population"
            raise InputError(f"{error} ({hint})") from None
        nodes[name] = [factor.codes_in(layout.levels[name]) for factor in factors]
    groups = layout.group_columns(trait, coded, size, nodes)
    fixed = layout.codings[trait].sparse({**coded, **groups}, size)

    random, unseen = {}, np.zeros(size)
    for name, share in shares.items():
        levels, width = layout.levels[name], len(layout.terms[name].coefficients)
        covariates = share.covariates(coded, size)
        random[name] = scipy.sparse.csr_array((size, len(levels) * width))
        for member, level in enumerate(nodes[name]):
            known, span = level >= 0, share.span(member)
            columns = level[known, None].astype(np.int64) * width + np.arange(span.start, span.stop)
            start = np.concatenate([[0], known.cumsum() * share.width])
            entries = (covariates[known].ravel(), columns.ravel(), start)
            random[name] += scipy.sparse.csr_array(entries, shape=random[name].shape)
            own = estimates.covariances[name][span, span]
            unseen += ((covariates @ own) * covariates).sum(axis=1) * ~known
    valid &= estimable(fixed, estimates.probes[trait])
    return Rows(widen(fixed, layout, trait), random, offset, unseen, valid)


def predict(
    fit: Fit,
    new: Any,
    random: bool | str | Sequence[str],
    se: bool,
    interval: str | None,
    level: float,
) -> pd.Series | pd.DataFrame:
    layout, found = fit.layout, fit.estimates
    if isinstance(random, Sequence):
        terms = [random] if isinstance(random, str) else list(random)
    else:
        terms = list(layout.terms) if random else []
    interval = interval and choose("interval", interval, ["confidence", "prediction"])
    specification = Specification(found.formula, residual=found.residual)
    table = as_table(new, Needs(*specification.columns(layout.variables)))
    results = []
    for trait in range(len(layout.formulas)):
        rows = new_rows(layout, found, table, trait, terms)
        columns = {"estimate": rows.mean(found)}
        if se or interval:
            variance = fit.uncertainty.prediction_variances(rows.fixed, rows.random) + rows.unseen
            columns["se"] = np.where(rows.valid, np.sqrt(variance), np.nan)
        if interval == "prediction":  # a new record also has the terms left out, and a residual
            variance += _residual_variance(fit, specification, table, trait)
            for name in layout.terms.keys() - set(terms):
                weights = loadings(layout, name, table).weights[trait]
                variance += np.einsum("mrc,cd,mrd->r", weights, found.covariances[name], weights)
        if interval:
            half = cutoff(level) * np.sqrt(variance)
            columns |= {"lower": columns["estimate"] - half, "upper": columns["estimate"] + half}
        result = pd.DataFrame(columns, table.index)
        results.append(result if se or interval else result["estimate"])
    return results[0] if len(results) == 1 else pd.concat(results, axis=1, keys=layout.traits)


def _residual_variance(fit: Fit, specification: Specification, table: Table, trait: int) -> Floats:
    """At a weight of one, and for each row's class and time where the variance depends on them."""
    traits, term = len(fit.layout.traits), specification.residual_term
    labels = fit.estimates.labels[RESIDUAL][trait::traits]
    variances = fit.estimates.covariances[RESIDUAL].diagonal()[trait::traits]
    if term is None or np.ptp(variances) <= 1e-12 * variances[0]:
        return np.full(table.size, variances[0])
    split = term.choice.split
    nodes = term.time
    if split is not None:
        nodes = (split,) if term.choice.common else (split, *term.time)
    wanted = grouping(Evaluator(table, fit.layout.learnt), nodes)
    places = [[(own + ":").startswith(level + ":") for own in labels] for level in wanted.levels]
    for level, found in zip(wanted.levels, places, strict=True):
        if not any(found):
            raise InputError(f"the fit has no residual variance for {level!r}")
    return np.append(variances[np.argmax(places, axis=1)], np.nan)[wanted.codes]
