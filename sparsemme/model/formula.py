"""The algebra of model terms: from a parsed formula to its fixed and random terms."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from sparsemme.errors import InputError
from sparsemme.model.catalogue import NAMES, Choice, read_choice
from sparsemme.model.syntax import Node, parse

MAX_TERMS = 5_000

#: An interaction of variables, in the order of their first appearance; () is the intercept.
Interaction = tuple[Node, ...]


@dataclass(frozen=True)
class RandomTerm:
    """`(effects | grouping)`. `only` picks one of the effects, as `||` does for each in turn."""

    effects: tuple[Interaction, ...]
    grouping: Interaction
    choice: Choice
    only: Interaction | None = None

    @property
    def members(self) -> list[Interaction]:
        """The groupings whose levels a row touches: several for `joint(animal, dam)`."""
        if self.grouping[0].is_call("joint"):
            return [(arg,) for arg in self.grouping[0].args]
        return [self.grouping]

    @property
    def group(self) -> str:
        return ":".join(n.value if n.kind == "name" else n.text for n in self.members[0])


@dataclass(frozen=True)
class Formula:
    """The model of one response."""

    response: Node
    fixed: tuple[Interaction, ...]
    offsets: tuple[Node, ...]
    random: tuple[RandomTerm, ...]

    @property
    def trait(self) -> str:
        return self.response.value if self.response.kind == "name" else self.response.text

    def variables(self) -> list[Node]:
        """The covariates and factors of the fixed terms and of the random terms' effects."""
        terms = [*self.fixed, *(effect for term in self.random for effect in term.effects)]
        terms += [(term.choice.split,) for term in self.random if term.choice.split is not None]
        return list(dict.fromkeys(node for term in terms for node in term))

    def groupings(self) -> list[Node]:
        nodes = (node for term in self.random for member in term.members for node in member)
        return list(dict.fromkeys(nodes))


def read_formulas(source: str | Sequence[str]) -> list[Formula]:
    """A formula a trait. `cbind(a, b) ~ ...` gives both traits the same right side."""
    formulas = []
    for text in source if isinstance(source, list | tuple) else [source]:
        tree = parse(text)  # type: ignore[arg-type]
        if not tree.is_infix("~") or tree.args[0].is_infix("~"):
            raise InputError(
                f"a formula has one '~', as in 'y ~ x + (1 | group)'; got {text[:200]!r}"
            )
        left, right = tree.args
        formula = _Expansion(right).formula(left)
        responses = left.args if left.is_call("cbind") else (left,)
        formulas += [replace(formula, response=response) for response in responses]
    traits = [formula.trait for formula in formulas]
    if not traits or len(set(traits)) < len(traits):
        raise InputError(f"each trait needs exactly one formula; the responses are {traits[:20]}")
    return formulas


class _Expansion:
    """Expands one right-hand side, as R's `terms` does."""

    def __init__(self, tree: Node) -> None:
        self.intercept = True
        self.variables: dict[Node, int] = {}
        self.offsets: list[Node] = []
        self.random: list[RandomTerm] = []
        self.work = 0
        nodes = sorted(self.expand(tree, top=True), key=len)
        order = list(self.variables)
        terms = [tuple(order[index] for index in sorted(term)) for term in nodes]
        self.terms: tuple[Interaction, ...] = ((), *terms) if self.intercept else tuple(terms)

    def formula(self, response: Node) -> Formula:
        fixed = tuple(term for term in self.terms if term != (response,))
        for term, count in Counter(self.random).items():
            if count > 1:
                raise InputError(
                    f"the same random term on {term.group!r} is there twice; for a second, "
                    f"unrelated effect of its levels write (1 | ide({term.group}))"
                )
        return Formula(response, fixed, tuple(self.offsets), tuple(self.random))

    def expand(self, node: Node, top: bool = False, sign: bool = True) -> list[frozenset[int]]:
        """The terms of an expression. `top` holds while only sums lie above it."""
        if node.kind == "sum":
            terms: dict[frozenset[int], None] = {}
            for symbol, item in zip(node.value, node.args, strict=True):
                for term in self.expand(item, top, sign == (symbol == "+")):
                    if symbol == "+":
                        terms.setdefault(term)
                    else:
                        terms.pop(term, None)
            return self.distinct(terms)
        if node.kind == "prefix" and node.value != "!":
            inner = self.expand(node.args[0], top, sign == (node.value == "+"))
            return inner if node.value == "+" else []
        if node.kind == "number" and float(node.value) in (0, 1):
            self.intercept = bool(float(node.value)) == sign
            return []
        if node.kind == "group" and not node.args[0].is_infix("|", "||"):
            return self.expand(node.args[0], top, sign)
        if node.kind == "group" or node.is_call("offset", *NAMES):
            if not (top and sign):
                raise InputError(f"{node.text} can only be added to the other terms, with '+'")
            self.special(node)
            return []
        if node.is_infix(":", "*", "/", "%in%", "^"):
            return self.combine(node)
        shown = node.text[:200]
        if node.is_infix("|", "||"):
            raise InputError(f"put the random term in parentheses, as in (1 | group): {shown}")
        if node.kind not in ("name", "call") or node.text == ".":
            hint = "list the columns" if node.text == "." else f"for arithmetic write I({shown})"
            raise InputError(f"{shown!r} is not a model term; {hint}")
        return [frozenset([self.variables.setdefault(node, len(self.variables))])]

    def combine(self, node: Node) -> list[frozenset[int]]:
        left = self.expand(node.args[0])
        if node.value == "^":
            power = float(node.args[1].value) if node.args[1].kind == "number" else 0.0
            if power < 1 or not power.is_integer():
                raise InputError(f"the power in {node.text} must be a whole number, or inside I()")
            terms = left
            for _ in range(min(int(power), len(left)) - 1):
                terms = self.distinct(a | b for a in left for b in terms)
            return terms
        right = self.expand(node.args[1])
        if node.value == "/":
            return self.distinct([*left, *(b.union(*left) for b in right)])
        if node.value == "%in%":
            return self.distinct(a.union(*right) for a in left)
        both = self.distinct(a | b for a in left for b in right)
        return both if node.value == ":" else self.distinct([*left, *right, *both])

    def distinct(self, terms: Iterable[frozenset[int]]) -> list[frozenset[int]]:
        found: dict[frozenset[int], None] = {}
        for term in terms:
            found[term] = None
            self.work += 1
            if len(found) > MAX_TERMS or self.work > 100 * MAX_TERMS:
                raise InputError(f"the formula expands to more than {MAX_TERMS:,} terms, the limit")
        return list(found)

    def special(self, node: Node) -> None:
        """Set aside an offset or a random term."""
        inner = node.positional if node.kind == "call" else list(node.args)
        if node.is_call("offset") and len(inner) == len(node.args) == 1:
            self.offsets.append(inner[0])
            return
        if len(inner) != 1 or not inner[0].is_infix("|", "||") or node.is_call("offset"):
            example = "x" if node.is_call("offset") else "0 + time | group"
            raise InputError(f"cannot read {node.text}: write it as {node.value}({example})")
        bar = inner[0]
        left = _Expansion(bar.args[0])
        if any(len(term) == 1 and term[0].is_call("legendre") for term in left.terms):
            left.terms = tuple(term for term in left.terms if term)  # it has its own constant
        if left.random or left.offsets or not left.terms:
            raise InputError(f"{node.text} needs effects, and only effects, on the left of its bar")
        groupings = _groupings(bar.args[1])
        if node.kind == "call" and bar.value == "||":
            raise InputError(f"{node.text} has a structure, so it takes a single bar")
        choice = Choice("diag" if bar.value == "||" else "us")
        if node.kind == "call":
            choice = read_choice(node.value, node.named, residual=False)
        for grouping in groupings:
            if bar.value == "||":
                self.random += [RandomTerm(left.terms, grouping, choice, one) for one in left.terms]
            else:
                self.random.append(RandomTerm(left.terms, grouping, choice))


def _groupings(node: Node) -> list[Interaction]:
    """`a/b` groups by `b:a` and by `a`, as lme4 names and orders them."""
    if node.kind == "group":
        return _groupings(node.args[0])
    if node.is_infix("/"):
        found = _groupings(node.args[0])
        outer = found[0]
        return [*((*inner, *outer) for inner in _groupings(node.args[1])), *found]
    if node.is_infix(":"):
        left, right = (_groupings(arg) for arg in node.args)
        if len(left) == len(right) == 1 and not any(n.is_call("joint") for n in left[0] + right[0]):
            return [left[0] + right[0]]
    elif node.is_call("joint"):
        if len(node.positional) == len(node.args) == len(set(node.args)) > 1:
            return [(node,)]
    elif node.kind in ("name", "call"):
        return [(node,)]
    raise InputError(f"cannot group by {node.text[:200]!r}: use a column, a:b, a/b or joint(a, b)")


@dataclass(frozen=True)
class ResidualTerm:
    """`choice(time | subject)`. Without a subject the unit is a record."""

    choice: Choice
    time: Interaction
    subject: Interaction
    with_trait: bool  # whether the structure also spans the traits

    @property
    def time_name(self) -> str:
        return ":".join(node.text for node in self.time)


def read_residual(source: str | None, traits: int) -> ResidualTerm | None:
    if source is None and traits == 1:
        return None
    tree = parse("us(trait)" if source is None else source)
    if tree.kind != "call" or len(tree.positional) != 1:
        raise InputError(
            "write the residual as in 'ar1(visit | subject)' or 'diag(sex)', "
            f"not {tree.text[:200]!r}"
        )
    choice = read_choice(tree.value, tree.named, residual=True)
    inner = tree.positional[0]
    left = inner.args[0] if inner.is_infix("|") else inner
    subject = _groupings(inner.args[1])[0] if inner.is_infix("|") else ()
    if left.kind == "sum" and left.text.startswith("0 + ") and len(left.args) == 2:
        left = left.args[1]
    named = () if left.text == "1" else _groupings(left)[0]
    time = tuple(node for node in named if traits == 1 or node.text != "trait")
    if inner.is_infix("|") and inner.args[1].is_infix("/"):
        raise InputError(
            f"in {tree.text}, write by=a for a matrix a group, or a:b for nested subjects"
        )
    with_trait = len(time) < len(named)
    if not subject and choice.name != "diag" and (time or not with_trait):
        raise InputError(f"{tree.text} needs a subject, as in {tree.value}({left.text} | subject)")
    if not named and not (choice.common and choice.name == "cs") and choice.name != "diag":
        raise InputError(f"{tree.text} needs a time, as in {tree.value}(visit | subject)")
    if choice.ordered and (len(named) > 1 or with_trait):
        raise InputError(f"{tree.text} needs a single column of times")
    return ResidualTerm(choice, time, subject, with_trait)
