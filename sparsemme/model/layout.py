"""What the training data fixed about a model's columns, and so all that new rows need."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from sparsemme.arrays import Floats, Ints
from sparsemme.errors import InputError, listing, unknown
from sparsemme.lazy import lazy
from sparsemme.model.catalogue import MAX_WIDTH
from sparsemme.model.coding import INTERCEPT, Coded, Coding, Variable
from sparsemme.model.data import Matrix, Table, take
from sparsemme.model.formula import Formula, Interaction, RandomTerm
from sparsemme.model.functions import CONSTANTS, Evaluator
from sparsemme.model.syntax import Node
from sparsemme.relationships.labels import Categories, interaction

RESIDUAL = "Residual"


@dataclass(frozen=True)
class Share:
    """One trait's part in a term: its covariates, once for each member of the grouping."""

    trait: int
    spec: RandomTerm
    coding: Coding
    effects: list[int]  # the terms of the coding that are used
    first: int  # its first coefficient
    classes: list[str]  # the levels of `by=` or `scale=`, each of which has its own coefficients

    @property
    def width(self) -> int:
        """The coefficients of one member."""
        return sum(self.coding.sizes[effect] for effect in self.effects) * max(len(self.classes), 1)

    @property
    def size(self) -> int:
        return self.width * len(self.spec.members)

    @property
    def nodes(self) -> list[Node]:
        """The variables that its covariates need."""
        split = [] if self.spec.choice.split is None else [self.spec.choice.split]
        return nodes_of([self.spec.effects[effect] for effect in self.effects]) + split

    def span(self, member: int) -> slice:
        return slice(self.first + member * self.width, self.first + (member + 1) * self.width)

    def covariates(self, coded: Coded, rows: int) -> Floats:
        values = self.coding.dense(coded, rows, self.effects)
        if (split := self.spec.choice.split) is None:
            return values
        return np.hstack(
            [values * (coded[split] == code)[:, None] for code in range(len(self.classes))]
        )


@dataclass
class Term:
    """A random term. Its coefficients run by trait, then by member, then by covariate."""

    name: str
    spec: RandomTerm
    shares: list[Share] = field(default_factory=list)
    coefficients: list[str] = field(default_factory=list)


@dataclass
class Layout:
    formulas: list[Formula]
    learnt: dict[str, Any]
    variables: list[dict[str, Variable]]  # by trait
    levels: dict[str, pd.Index]  # by term
    groups: dict[str, pd.DataFrame]  # by term: each level's share in fixed unknown-parent groups

    @property
    def traits(self) -> list[str]:
        return [formula.trait for formula in self.formulas]

    @lazy
    def codings(self) -> list[Coding]:
        """Each trait's X: its fixed terms, and then those of fixed unknown-parent groups."""
        codings = []
        for trait, formula in enumerate(self.formulas):
            terms, known = list(formula.fixed), dict(self.variables[trait])
            for node, name, share in self._grouped(trait):
                own = self.terms[name].coefficients[share.first : share.first + share.size]
                ends = [f":{coefficient}" for coefficient in own] if len(own) > 1 else [""]
                labels = [group + end for end in ends for group in self.groups[name].columns[::-1]]
                known[node.text] = Variable(False, labels)
                terms.append((node,))
            codings.append(Coding(terms, known))
        return codings

    def _grouped(self, trait: int) -> list[tuple[Node, str, Share]]:
        """For each of a trait's terms that has fixed groups: their variable, its name and share."""
        return [
            (Node(f"group({name})", "name", name), name, share)
            for name in self.groups
            for share in self.terms[name].shares
            if share.trait == trait
        ]

    def group_columns(
        self, trait: int, coded: Coded, rows: int, nodes: Mapping[str, Sequence[Ints]]
    ) -> Coded:
        """Z Q, given each member's levels. Groups run backwards, so that the first is the base."""
        columns = {}
        for node, name, share in self._grouped(trait):
            genes = self.groups[name].to_numpy()[:, ::-1]
            if name not in nodes:
                columns[node] = np.zeros((rows, share.size * genes.shape[1]))
                continue
            covariates = share.covariates(coded, rows).T
            columns[node] = np.hstack(
                [genes[n] * (x * (n >= 0))[:, None] for n in nodes[name] for x in covariates]
            )
        return columns

    def group_effects(self, name: str, beta: list[Floats]) -> Floats:
        """The fixed effect of each group on each coefficient of a term."""
        found = [
            beta[trait][coding.columns([coding.terms.index((node,))])]
            for trait, coding in enumerate(self.codings)
            for node, term, _ in self._grouped(trait)
            if term == name
        ]
        return np.concatenate(found).reshape(-1, self.groups[name].shape[1]).T[::-1]

    def prefixed(self, trait: int, names: Iterable[str]) -> list[str]:
        prefix = f"{self.formulas[trait].trait}:" if len(self.formulas) > 1 else ""
        return [prefix + name for name in names]

    def fixed_names(self, columns: Sequence[Ints]) -> list[str]:
        """The names of some of each trait's columns of X."""
        pairs = enumerate(zip(self.codings, columns, strict=True))
        return [name for t, (coding, own) in pairs for name in self.prefixed(t, coding.names(own))]

    @lazy
    def terms(self) -> dict[str, Term]:
        """Each trait's nth term on a grouping is part of the same term: `g`, `g.1`, ..."""
        terms: dict[tuple[str, int], Term] = {}
        taken = {RESIDUAL}
        for trait, formula in enumerate(self.formulas):
            seen: Counter[str] = Counter()
            for spec in formula.random:
                key = spec.group, seen[spec.group]
                seen[spec.group] += 1
                if key not in terms:
                    name, count = spec.group, 0
                    while name in taken:
                        count += 1
                        name = f"{spec.group}.{count}"
                    taken.add(name)
                    terms[key] = Term(name, spec)
                self._add_share(terms[key], trait, spec)
        return {term.name: term for term in terms.values()}

    def _add_share(self, term: Term, trait: int, spec: RandomTerm) -> None:
        if spec.choice != term.spec.choice:
            raise InputError(f"the traits give the term {term.name!r} different structures")
        coding = Coding(spec.effects, self.variables[trait])
        effects = [i for i, effect in enumerate(spec.effects) if spec.only in (None, effect)]
        split = spec.choice.split
        classes = [] if split is None else list(self.variables[trait][split.text].labels)
        share = Share(trait, spec, coding, effects, len(term.coefficients), classes)
        term.shares.append(share)
        if (width := share.first + share.size) > MAX_WIDTH:
            raise InputError(
                f"the term {term.name!r} has {width:,} coefficients a level; "
                f"the limit is {MAX_WIDTH}"
            )
        names = coding.names(coding.columns(effects))
        if classes:
            names = [f"{level}:{name}" for level in classes for name in names]
        if len(spec.members) > 1:
            members = [replace(spec, grouping=member).group for member in spec.members]
            names = [m if name == INTERCEPT else f"{m}:{name}" for m in members for name in names]
        term.coefficients += self.prefixed(trait, names)

    def term(self, name: str | None) -> Term:
        """A random term by name; None will do where there is only one."""
        if name is None and len(self.terms) == 1:
            return next(iter(self.terms.values()))
        if not self.terms:
            raise InputError("the model has no random term")
        if name is None:
            raise InputError(f"say which random term: the model has {listing(self.terms)}")
        if name not in self.terms:
            raise unknown("random term", name, self.terms)
        return self.terms[name]

    def learn(self, trait: int, evaluator: Evaluator, rows: Ints | slice) -> Coded:
        """Record the levels that a trait's training rows have, and code them."""
        coded, known = {}, self.variables[trait]
        for node in self.formulas[trait].variables():
            value = take(evaluator.variable(node), rows)
            if isinstance(value, Categories):
                value = value.used()
                known[node.text], coded[node] = Variable(True, value.levels), value.codes
            elif isinstance(value, Matrix):
                known[node.text], coded[node] = Variable(False, value.suffixes), value.values
            else:
                known[node.text], coded[node] = Variable(False, [""]), value
        self.learnt[f"means {trait}"] = _means(self.formulas[trait], evaluator.table, rows)
        return coded

    def code(self, trait: int, evaluator: Evaluator, nodes: Iterable[Node]) -> Coded:
        """New rows in the training codes: -1 or NaN where missing. A new level is refused."""
        coded = {}
        for node in nodes:
            variable = self.variables[trait][node.text]
            if not variable.is_factor:
                value = evaluator.variable(node)
                coded[node] = value.values if isinstance(value, Matrix) else evaluator.numbers(node)
                continue
            factor = evaluator.factor(node)
            coded[node] = factor.codes_in(pd.Index(variable.labels))
            if (new := np.flatnonzero((coded[node] < 0) & (factor.codes >= 0))).size:
                raise InputError(
                    f"{node.text} is {factor.levels[factor.codes[new[0]]]!r} at "
                    f"{evaluator.table.where(new[0])}, a level that the fit did not have"
                )
        return coded


def _means(formula: Formula, table: Table, rows: Ints | slice) -> dict[str, float]:
    """The mean of each numeric column in the fixed part, where marginal means hold it."""
    nodes = (*nodes_of(formula.fixed), *formula.offsets)
    means = {}
    for name in dict.fromkeys(name for node in nodes for name in node.names()):
        if name in table.columns or name not in CONSTANTS:
            value = table.value(name)
            if not isinstance(value, Categories):
                means[name] = float(value[rows].mean())
    return means


def grouping(evaluator: Evaluator, nodes: Interaction) -> Categories:
    return interaction([evaluator.factor(node) for node in nodes])


def nodes_of(terms: Sequence[Interaction]) -> list[Node]:
    return list(dict.fromkeys(node for term in terms for node in term))
