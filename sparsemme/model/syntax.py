"""R's expression grammar, as far as formulas use it. Parsing only builds a tree."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from sparsemme.errors import InputError

MAX_LENGTH = 100_000
MAX_DEPTH = 60

_NAME = r"(?:[^\W\d]|\.(?!\d))[\w.]*"
_TOKEN = re.compile(
    rf"""\s*(?:(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?L?(?![\w.]))
    |(?P<name>{_NAME}|`[^`]+`)
    |(?P<text>"[^"]*"|'[^']*')
    |(?P<symbol>%in%|%/%|%%|\|\||&&|[<>=!]=|\*\*|[-+*/^:~|&<>!=(),])
    |(?P<end>\Z)|(?P<stray>.))""",
    re.VERBOSE | re.DOTALL,
)
_POWER = {
    **{"~": 1, "|": 2, "||": 2, "&": 3, "&&": 3},
    **dict.fromkeys(("<", ">", "<=", ">=", "==", "!="), 5),
    **{"+": 6, "-": 6, "*": 7, "/": 7, "%in%": 8, "%%": 8, "%/%": 8, ":": 9, "^": 11},
}
_PREFIX = {"!": 4, "+": 10, "-": 10}


@dataclass(frozen=True)
class Node:
    """kind is number, name, text, call, group (parentheses), prefix, infix or sum.

    Nodes are equal when their `text` is: the expression as R prints it, which names coefficients.
    A sum's `value` has the sign of each argument; a call's `keywords` has each one's name or "".
    """

    text: str
    kind: str = field(compare=False)
    value: str = field(compare=False)
    args: tuple[Node, ...] = field(default=(), compare=False)
    keywords: tuple[str, ...] = field(default=(), compare=False)
    depth: int = field(default=0, compare=False)

    def is_call(self, *names: str) -> bool:
        return self.kind == "call" and self.value in names

    def is_infix(self, *symbols: str) -> bool:
        return self.kind == "infix" and self.value in symbols

    @property
    def positional(self) -> list[Node]:
        return [arg for arg, key in zip(self.args, self.keywords, strict=True) if not key]

    @property
    def named(self) -> dict[str, Node]:
        return {key: arg for arg, key in zip(self.args, self.keywords, strict=True) if key}

    def names(self) -> list[str]:
        """Every name in the expression, in order."""
        if self.kind == "name":
            return [self.value]
        return [name for arg in self.args for name in arg.names()]


def name_node(name: str) -> Node:
    return Node(name if re.fullmatch(_NAME, name) else f"`{name}`", "name", name)


class _Token(NamedTuple):
    kind: str
    text: str
    place: int


def parse(source: str) -> Node:
    if not isinstance(source, str):
        raise InputError(f"a formula must be text, not {type(source).__name__}")
    if len(source) > MAX_LENGTH:
        raise InputError(f"the formula has {len(source):,} characters; the limit is {MAX_LENGTH:,}")
    parser = _Parser(source)
    node = parser.expression(0, 0)
    if parser.token.kind != "end":
        hint = " (a name with spaces goes in backticks)" if parser.token.kind == "name" else ""
        raise parser.error(f"unexpected {parser.token.text!r}{hint}")
    return node


class _Parser:
    """Precedence climbing, with R's precedences."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.tokens: list[_Token] = []  # the next one is last
        for match in _TOKEN.finditer(source):
            kind = str(match.lastgroup)
            text = "^" if match[kind] == "**" else match[kind]
            self.tokens.append(_Token(kind, text, match.start(kind)))
        self.tokens.reverse()

    @property
    def token(self) -> _Token:
        return self.tokens[-1]

    def error(self, problem: str) -> InputError:
        place = self.token.place
        low = max(0, place - 60)
        line = re.sub(r"\s", " ", self.source[low : place + 30])
        return InputError(
            f"cannot read the formula: {problem} at character {place + 1}\n"
            f"  {line}\n  {' ' * (place - low)}^"
        )

    def accept(self, symbol: str) -> bool:
        found = self.token.kind == "symbol" and self.token.text == symbol
        if found:
            self.tokens.pop()
        return found

    def close(self) -> None:
        if not self.accept(")"):
            raise self.error("expected ')'")

    def node(
        self, text: str, kind: str, value: str, *args: Node, keys: tuple[str, ...] = ()
    ) -> Node:
        depth = 1 + max((arg.depth for arg in args), default=0)
        if depth > MAX_DEPTH:
            raise self.error(f"nesting deeper than {MAX_DEPTH}")
        return Node(text, kind, value, args, keys, depth)

    def expression(self, least: int, depth: int) -> Node:
        if depth > MAX_DEPTH:
            raise self.error(f"nesting deeper than {MAX_DEPTH}")
        left = self.operand(depth + 1)
        while self.token.kind == "symbol" and (power := _POWER.get(self.token.text, 0)) > least:
            left = self.sum(left, depth) if power == _POWER["+"] else self.infix(left, depth)
        return left

    def sum(self, first: Node, depth: int) -> Node:
        """A run of + and - is one node, so that a long formula is not a deep one."""
        signs, items, text = "+", [first], [first.text]
        while self.token.kind == "symbol" and self.token.text in "+-":
            signs += self.tokens.pop().text
            items.append(self.expression(_POWER["+"], depth + 1))
            text += [signs[-1], items[-1].text]
        return self.node(" ".join(text), "sum", signs, *items)

    def infix(self, left: Node, depth: int) -> Node:
        symbol = self.tokens.pop().text
        least = _POWER[symbol] - 1 if symbol == "^" else _POWER[symbol]  # ^ binds to the right
        right = self.expression(least, depth + 1)
        gap = "" if symbol in (":", "^", "/", "%%", "%/%") else " "
        return self.node(gap.join([left.text, symbol, right.text]), "infix", symbol, left, right)

    def operand(self, depth: int) -> Node:
        kind, text, _ = self.token
        if kind == "symbol" and text in _PREFIX:
            self.tokens.pop()
            inner = self.expression(_PREFIX[text], depth)
            return self.node(text + inner.text, "prefix", text, inner)
        if self.accept("("):
            inner = self.expression(0, depth)
            self.close()
            return self.node(f"({inner.text})", "group", "", inner)
        if kind not in ("number", "text", "name"):
            raise self.error("it ends too soon" if kind == "end" else f"unexpected {text!r}")
        self.tokens.pop()
        if kind == "number":
            return Node(_number_text(text), kind, text.rstrip("L"))
        if kind == "text":
            return Node(f'"{text[1:-1]}"', kind, text[1:-1])
        return self.call(text, depth) if self.accept("(") else name_node(text.strip("`"))

    def call(self, function: str, depth: int) -> Node:
        args: list[Node] = []
        keys: list[str] = []
        while not self.accept(")"):
            if args and not self.accept(","):
                raise self.error("expected ',' or ')'")
            named = self.token.kind == "name" and self.tokens[-2][:2] == ("symbol", "=")
            keys.append(self.tokens.pop().text if named else "")
            if named:
                self.tokens.pop()
            args.append(self.expression(0, depth))
        inside = (f"{k} = {arg.text}" if k else arg.text for k, arg in zip(keys, args, strict=True))
        text = f"{function}({', '.join(inside)})"
        return self.node(text, "call", function, *args, keys=tuple(keys))


def _number_text(text: str) -> str:
    """A number as R prints it: fixed notation unless scientific is shorter."""
    if text.endswith("L"):
        return text
    fixed = f"{float(text):.15g}"
    scientific = re.sub(r"\.?0*e", "e", f"{float(text):.14e}")
    return fixed if len(fixed) <= len(scientific) else scientific
