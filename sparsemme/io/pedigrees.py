"""A pedigree from a table or a file."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from sparsemme.errors import InputError, listing
from sparsemme.io.header import UNNAMED
from sparsemme.io.tables import Needs, as_table, several
from sparsemme.linalg.machine import limits
from sparsemme.model.data import Table
from sparsemme.relationships.checking import check
from sparsemme.relationships.pedigree import Pedigree

USUAL_NAMES = {
    "animal": "animal id ind indiv individual iid anim progeny offspring calf tag line plant",
    "sire": "sire father fid pat paternal dad parent1",
    "dam": "dam mother mid mat maternal mum mom parent2",
    "mgs": "mgs maternalgrandsire damsire",
}


def pedigree(
    source: Any,
    *,
    animal: str | None = None,
    sire: str | None = None,
    dam: str | None = None,
    mgs: str | None = None,
    inbreeding: bool = True,
    unknown: Iterable[object] = (),
    groups: Iterable[object] | None = None,
    random_groups: bool = False,
) -> Pedigree:
    """Read, check and sort a pedigree, given as a table or a file's path.

    animal, sire, dam: the columns; by default those with the usual names, else the first three.
    mgs: the maternal grandsire's column, in place of the dam's, for a pedigree of sires.
    inbreeding: whether A accounts for inbreeding.
    unknown: further spellings of an unknown parent.
    groups: the parents that are unknown-parent groups; by default, negative whole numbers.
    random_groups: give the groups the term's own covariance, in place of fixed effects.
    """
    if dam is not None and mgs is not None:
        raise InputError("give `dam` or `mgs`, not both")
    given = {"animal": animal, "sire": sire, "dam": dam, "mgs": mgs}
    named = [name for name in given.values() if isinstance(name, str)]
    table = as_table(source, Needs(named + _spellings(*USUAL_NAMES), ids=None))
    found = _columns(table, given)
    with limits():
        return check(
            [table.series(name) for name in found.values()],
            table.where,
            grandsires="mgs" in found,
            inbreeding=inbreeding,
            unknown=several(unknown),
            groups=None if groups is None else several(groups),
            random_groups=random_groups,
        )


def _spellings(*roles: str) -> list[str]:
    ends = ("", "id", "_id", "no", "name", "code")
    return [word + end for role in roles for word in USUAL_NAMES[role].split() for end in ends]


def usual_column(names: Iterable[str], role: str) -> str | None:
    """The column whose name, such as `Sire_ID`, most usually has this role."""
    plain = {re.sub(r"[\W_]", "", name).lower(): name for name in reversed(list(names))}
    return next((plain[spelling] for spelling in _spellings(role) if spelling in plain), None)


def _columns(table: Table, given: dict[str, str | None]) -> dict[str, str]:
    found = {role: table.resolve(str(name)) for role, name in given.items() if name is not None}
    for role in ("sire", "dam", "mgs", "animal"):
        free = [name for name in table.columns if name not in found.values()]
        rivals = {"dam", "mgs"} if role in ("dam", "mgs") else {role}
        name = usual_column(free, role)
        if name is not None and rivals.isdisjoint(found):
            found[role] = name
    roles = ["animal", "sire", "mgs" if "mgs" in found else "dam"]
    free = [name for name in table.columns if name not in found.values()]
    if len(free) < 3 - len(found):
        raise InputError(
            f"a pedigree needs columns for animal, sire and dam; it has {list(table.columns)}"
        )
    columns = {role: found[role] if role in found else free.pop(0) for role in roles}
    guessed = [role for role in roles[1:] if role not in found]
    if guessed and free and next(iter(table.columns)) != UNNAMED.format(1):
        _check_guesses(table, columns, guessed, free)
    return columns


def _check_guesses(
    table: Table, columns: dict[str, str], guessed: list[str], spare: list[str]
) -> None:
    """A parents' column chosen by position must hold some animals. It need not if it is in its
    usual place, and no spare column holds any either: the parents may all be founders."""
    animals = table.series(columns["animal"])
    usual = dict(zip(columns, table.columns, strict=False))

    def has_animals(name: str) -> bool:
        return bool(animals.isin(table.series(name)[:: 1 + table.size // 5000].dropna()).any())

    for role in guessed:
        name = columns[role]
        if not has_animals(name) and (name != usual[role] or any(map(has_animals, spare))):
            raise InputError(
                f"no column of the pedigree is named as the {role}, and {name!r} holds none of its "
                f"animals; name the column with {role}=, among {listing(table.columns)}"
            )
