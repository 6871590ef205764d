"""A model as the user states it, parsed and checked before any data are read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sparsemme.errors import InputError, choose
from sparsemme.model.coding import Variable
from sparsemme.model.formula import read_formulas, read_residual
from sparsemme.model.functions import FACTOR_FUNCTIONS
from sparsemme.model.syntax import Node
from sparsemme.relationships.base import Relationship


@dataclass
class Specification:
    formula: str | Sequence[str]
    method: str = "reml"
    weights: Any = None
    related: Mapping[str, Relationship] = field(default_factory=dict)
    residual: str | None = None
    variances: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.formulas = read_formulas(self.formula)
        self.residual_term = read_residual(self.residual, len(self.formulas))
        self.method = choose("method", self.method, ["reml", "ml", "anova"])
        for name in ("related", "variances"):
            if not isinstance(getattr(self, name), Mapping):
                raise InputError(f"{name} must be a dict whose keys are the names of terms")

        for name, given in self.related.items():
            if not isinstance(given, Relationship):
                raise InputError(
                    f"related[{name!r}] must come from sparsemme.pedigree, relationship, "
                    f"genomic or single_step, not be a {type(given).__name__}"
                )

    @property
    def restricted(self) -> bool:
        return self.method != "ml"

    def residual_nodes(self) -> list[Node]:
        if (term := self.residual_term) is None:
            return []
        split = [] if term.choice.split is None else [term.choice.split]
        return [*term.subject, *term.time, *split]

    def id_columns(self) -> list[str]:
        """The columns that name levels, and so are text whatever they look like."""
        nodes = [node for formula in self.formulas for node in formula.groupings()]
        if self.residual_term:
            nodes += self.residual_term.subject
        nodes = [node.args[0] if node.is_call("ide") and node.args else node for node in nodes]
        return list(dict.fromkeys(node.value for node in nodes if node.kind == "name"))

    def columns(
        self, trained: Sequence[Mapping[str, Variable]] = ()
    ) -> tuple[list[str], list[str]]:
        """Every column that the model names, and those that a file must keep as text.

        For new rows, `trained` says which columns were factors, and the response is not needed.
        """
        nodes = self.residual_nodes()
        for formula in self.formulas:
            nodes += [*formula.variables(), *formula.groupings(), *formula.offsets]
            if not trained:
                nodes.append(formula.response)
        factors = {text for known in trained for text in known if known[text].is_factor}
        times = self.residual_term.time if self.residual_term else ()
        ids = self.id_columns()
        for node in nodes:
            if node.kind == "name" and node.text in factors:
                ids.append(node.value)
            elif node.is_call("interaction"):
                ids += [arg.value for arg in node.args]
            elif node.is_call(*FACTOR_FUNCTIONS) and node.args and node not in times:
                ids.append(node.args[0].value)
        names = [name for node in nodes for name in node.names()]
        if isinstance(self.weights, str):
            names.append(self.weights)
        return names, ids
