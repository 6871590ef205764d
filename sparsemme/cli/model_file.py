"""Reads a TOML model file, checking every key and type. Paths are relative to the file."""

from __future__ import annotations

import tomllib
from pathlib import Path
from typing import Any

from sparsemme.errors import InputError, unknown
from sparsemme.io.files import read_text

MAX_SIZE = 1_000_000

# A schema is a type; Path for a path; a list of one schema; a tuple of alternatives; or a dict of
# keys, where "*" stands for any key.
NUMBER = (int, float)
LABEL = (str, int, float)
CODES = (*LABEL, [LABEL])
MATRIX = (*NUMBER, [NUMBER], [[NUMBER]])
FILE = {
    "path": Path,
    "columns": [str],
    "missing": (*CODES, {"*": CODES}),
    "decimal": str,
    "dates": str,
    "sheet": str,
    "encoding": str,
}
PEDIGREE = {
    **FILE,
    **dict.fromkeys(("animal", "sire", "dam", "mgs"), str),
    "unknown": CODES,
    "groups": CODES,
    "inbreeding": bool,
    "random_groups": bool,
}
GENOTYPES = {"path": Path, "min_frequency": NUMBER, "call_rate": NUMBER, "animal_call_rate": NUMBER}
RELATED = {
    "pedigree": (Path, PEDIGREE),
    "genotypes": (Path, GENOTYPES),
    "matrix": Path,
    "ids": (Path, [LABEL]),
    "inverse": bool,
    **dict.fromkeys(("blend", "ridge", "tau", "omega", "conflicts"), NUMBER),
    "tune": bool,
    "core": (bool, int, [LABEL]),
    "frequencies": (*NUMBER, [NUMBER], {"*": NUMBER}),
    "seed": int,
}
CONTROL = {
    "algorithm": str,
    "start": {"*": MATRIX},
    "tolerance": NUMBER,
    "memory_limit": NUMBER,
    "progress": bool,
    "max_iterations": int,
    "threads": int,
    "seed": int,
    "checkpoint": Path,
    "warm_start": Path,
}
MODEL = {
    "formula": (str, [str]),
    "data": (Path, FILE),
    "out": Path,
    "control": CONTROL,
    "reliability": bool,
    "related": {"*": RELATED},
    "variances": {"*": MATRIX},
    **dict.fromkeys(("method", "weights", "residual", "solver"), str),
}

_WORDS = {
    str: "text",
    Path: "a path",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    dict: "a table",
    list: "a list",
}


def read_model(path: str) -> dict[str, Any]:
    if Path(path).is_file() and Path(path).stat().st_size > MAX_SIZE:
        raise InputError(f"{path} is larger than {MAX_SIZE:,} bytes, the limit for a model file")
    try:
        found = tomllib.loads(read_text(path)[:MAX_SIZE])
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a model file in TOML: {str(error)[:300]}") from None
    settings: dict[str, Any] = _checked(found, MODEL, path, Path(path).parent)
    for key in ("formula", "data"):
        if key not in settings:
            raise InputError(f"{path} has no {key!r}")
    return settings


def _alternatives(schema: Any) -> tuple[Any, ...]:
    return schema if isinstance(schema, tuple) else (schema,)


def _checked(value: Any, schema: Any, name: str, folder: Path) -> Any:
    options = _alternatives(schema)
    for option in options:
        if isinstance(option, dict) and isinstance(value, dict):
            return _checked_table(value, option, name, folder)
        if isinstance(option, list) and isinstance(value, list):
            lists = [own for own in options if isinstance(own, list)]
            items = tuple(item for own in lists for item in _alternatives(own[0]))
            return [_checked(item, items, name, folder) for item in value]
        if option is Path and isinstance(value, str) and "\0" not in value:
            return str(folder / value)
        if type(value) is option and (option is not int or abs(value) < 2**63):
            return value
    words = (_WORDS[own if isinstance(own, type) else type(own)] for own in options)
    raise InputError(f"{name} must be {' or '.join(dict.fromkeys(words))}, not {str(value)[:80]}")


def _checked_table(
    table: dict[str, Any], schema: dict[str, Any], name: str, folder: Path
) -> dict[str, Any]:
    for key in table:
        if key not in schema and "*" not in schema:
            raise unknown(f"key in {name}:", key, schema)
    if "path" in schema and "path" not in table:
        raise InputError(f"{name} has no 'path'")
    return {
        key: _checked(value, schema.get(key, schema.get("*")), f"{name} [{key}]", folder)
        for key, value in table.items()
    }
