"""Breeding values and ratios of variances, at given covariates where terms have slopes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from sparsemme.arrays import Floats
from sparsemme.errors import InputError, choose
from sparsemme.io.pedigrees import usual_column
from sparsemme.io.tables import as_table
from sparsemme.model.functions import Evaluator
from sparsemme.model.layout import RESIDUAL, Layout
from sparsemme.results.components import with_errors
from sparsemme.results.diagnosis import genetic_multiple

if TYPE_CHECKING:
    from sparsemme.results.fit import Fit


class Loadings(NamedTuple):
    """weights[trait, member, row] combines a term's coefficients into its effect on a row."""

    weights: Floats
    rows: pd.Index


def loadings(layout: Layout, name: str, at: Any) -> Loadings:
    term = layout.terms[name]
    table = as_table(pd.DataFrame(index=[0]) if at is None else at)
    members = max(len(share.spec.members) for share in term.shares)
    weights = np.zeros((len(layout.formulas), members, table.size, len(term.coefficients)))
    for share in term.shares:
        nodes = share.nodes
        if nodes and at is None:
            raise InputError(
                f"the variance of {name!r} depends on {nodes[0].text}: give its values, as in "
                f"at={{{nodes[0].names()[0]!r}: [...]}}"
            )
        coded = layout.code(share.trait, Evaluator(table, layout.learnt), nodes)
        covariates = share.covariates(coded, table.size)
        for member in range(len(share.spec.members)):
            weights[share.trait, member, :, share.span(member)] = covariates
    single = table.frame.shape[1] == 1
    return Loadings(weights, pd.Index(table.frame.iloc[:, 0]) if single else table.frame.index)


def _index(*axes: tuple[str, Any]) -> pd.Index:
    """The product of the axes that have more than one entry."""
    kept = [(name, labels) for name, labels in axes if len(labels) > 1] or [axes[0]]
    names, labels = zip(*kept, strict=True)
    if len(kept) == 1:
        return pd.Index(labels[0], name=names[0])
    sizes = [len(own) for own in labels]
    if all(pd.Index(own).is_unique for own in labels[1:]):  # spares sorting millions of ids
        codes = np.indices(sizes).reshape(len(sizes), -1)
        return pd.MultiIndex(labels, codes, names=names, verify_integrity=False)
    return pd.MultiIndex.from_product(labels, names=names)


def genetic_term(fit: Fit, term: str | None) -> str:
    """The named term; else the related one, or among several the one on the animal itself."""
    related = {fit.layout.terms[name].spec.group: name for name in reversed(fit.estimates.related)}
    if term is None and len(related) == 1:
        (term,) = related.values()
    elif term is None and (group := usual_column(related, "animal")):
        term = related[group]
    return fit.layout.term(term).name


def genetic_parts(fit: Fit, term: str | None, multiple: float | None) -> dict[str, float]:
    """The genetic term, with the others that `||` split from it, and their multiples."""
    name = genetic_term(fit, term)
    terms, related = fit.layout.terms, fit.estimates.related
    names = [other for other in related if name in related and terms[other].spec.group == name]
    if multiple is not None and not multiple > 0:
        raise InputError(f"multiple must be positive, not {multiple!r}")
    return dict.fromkeys(names or [name], multiple or related.get(name, genetic_multiple(name)))


def breeding_values(
    fit: Fit, name: str, at: Any, total: bool, reliability: bool | str
) -> pd.DataFrame:
    layout, found = fit.layout, fit.estimates
    term, values = layout.terms[name], found.effects[name]
    weights = np.eye(values.shape[1])
    axes: list[tuple[str, Any]] = [("coefficient", term.coefficients)]
    if at is not None:
        weights, rows = loadings(layout, name, at)
        members = [member[0].text for member in term.spec.members]
        axes = [
            ("trait", layout.traits),
            ("member", members),
            (rows.name or "row", [0] if total else rows),
        ]
        weights = (weights.sum(axis=2) if total else weights).reshape(-1, values.shape[1])
    if name in layout.groups:
        values = values + layout.groups[name].to_numpy() @ layout.group_effects(name, found.beta)
    unrelated = np.ones(len(values)), np.zeros(len(values))
    diagonal, inbreeding = fit.uncertainty.relatives(name) if name in found.related else unrelated
    columns = {"ebv": (values @ weights.T).ravel()}
    if reliability:
        if reliability is not True:
            choose("reliability", str(reliability), ["unadjusted"])
            diagonal = np.ones(len(values))
        columns |= _reliabilities(fit, name, weights, diagonal)
    columns["inbreeding"] = inbreeding.repeat(len(weights))
    if reliability and found.solver == "iterative":
        columns["approximate"] = np.ones(len(columns["ebv"]), bool)
    return pd.DataFrame(columns, _index(("id", layout.levels[name]), *axes), copy=False)


def _reliabilities(fit: Fit, name: str, weights: Floats, diagonal: Floats) -> dict[str, Floats]:
    """For each level and each row w of the weights, pev = w' E w and 1 - pev / (K_ii w' S w)."""
    if name in fit.layout.groups:  # an error variance would depend on the choice of base
        pev = np.full((len(diagonal), len(weights)), np.nan)
    else:
        errors = fit.uncertainty.effect_errors(name)
        pev = np.einsum("lij,ri,rj->lr", errors, weights, weights, optimize=len(weights) > 3)
    own = ((weights @ fit.estimates.covariances[name]) * weights).sum(axis=1)
    variance = np.outer(diagonal, own)
    share = np.divide(pev, variance, out=np.ones(pev.shape), where=variance > 0)
    reliability = np.where(share > 1 - 1e-12, 0.0, 1 - share.clip(0))
    return {"pev": pev.ravel(), "reliability": reliability.ravel()}


def share_of_variance(
    fit: Fit, parts: dict[str, float], at: Any, whole: bool = True
) -> pd.Series | pd.DataFrame:
    """A weighted sum of terms' variances by trait and row, over the phenotypic variance if `whole`.

    A joint term counts its first member above, and below has the variance of a record whose
    members are animal and dam: the covariance counts once, since they are related by a half.
    """
    layout, found = fit.layout, fit.estimates
    weights = {name: loadings(layout, name, at) for name in (layout.terms if whole else parts)}
    # The residual's positions by trait; one will do where their variances are tied.
    variances = fit.components.variances(RESIDUAL)
    positions = np.arange(variances.shape[1]).reshape(-1, len(layout.formulas)).T
    by_trait = variances[:, positions]
    if not whole or np.allclose(by_trait, by_trait[..., :1], rtol=1e-12, atol=0):
        positions = positions[:, :1]

    def ratio(matrices: dict[str, Floats]) -> Floats:
        above = np.zeros(1)
        below = matrices[RESIDUAL].diagonal()[positions][:, None, :]
        for name, (w, _) in weights.items():
            among = np.einsum("tarc,cd,tbrd->trab", w, matrices[name], w)[..., None]
            own = among.trace(axis1=2, axis2=3)
            related = 0.5 if name in found.related else 0.0
            below = below + own + related * (among.sum(axis=(2, 3)) - own)
            above = above + parts.get(name, 0.0) * among[:, :, 0, 0]
        return above / below if whole else above

    rows = next(iter(weights.values())).rows
    classes = [found.labels[RESIDUAL][p].removesuffix(f":{layout.traits[0]}") for p in positions[0]]
    index = _index(("trait", layout.traits), (rows.name or "row", rows), ("residual", classes))
    return with_errors(*fit.components.delta(ratio), index)


def permanent_terms(fit: Fit, name: str) -> list[str]:
    """The terms that group the rows just as this one's first member does."""
    parts = dict(zip(fit.layout.terms, fit.posterior.problem.design.parts, strict=False))
    first = {
        n: part.node[part.start[:-1].clip(max=len(part.node) - 1)] for n, part in parts.items()
    }

    def alike(other: str) -> bool:
        pairs = np.unique(first[name].astype(np.int64) * parts[other].nodes + first[other])
        return len(pairs) == len(np.unique(first[name])) == len(np.unique(first[other]))

    return [other for other in parts if alike(other)]
