"""From three raw columns of ids to a sorted, checked pedigree."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd

from sparsemme.arrays import Flags, Ints
from sparsemme.errors import InputError
from sparsemme.linalg.graph import inverse_permutation
from sparsemme.relationships import descent
from sparsemme.relationships.labels import as_labels, categories, means_unknown, whole
from sparsemme.relationships.numbering import factorize
from sparsemme.relationships.pedigree import Pedigree


def check(
    columns: list[pd.Series],
    where: Callable[[int], str],
    *,
    grandsires: bool,
    inbreeding: bool,
    unknown: Iterable[object],
    groups: Iterable[object] | None,
    random_groups: bool,
) -> Pedigree:
    """`columns` are animal, sire and dam (or maternal grandsire); `where` names a row."""
    labels, codes = _coded(columns)
    absent, is_group = _not_animals(labels, codes, unknown, groups)
    rows = _animal_rows(labels, codes, absent, is_group, where)
    animal, given = codes[0, rows], codes[1:, rows].T
    given = np.where(absent[given], -1, given)

    repeats = _repeats(labels, codes, rows, animal, given, where)
    if len(repeats):
        animal, given = np.delete(animal, repeats), np.delete(given, repeats, axis=0)

    # The members are the random groups, the parents with no row, and then the listed animals.
    rowless = np.zeros(len(labels) + 1, bool)
    rowless[given.ravel()] = True
    rowless[-1] = rowless[animal] = False
    added = np.flatnonzero(rowless & ~is_group)
    group_codes = np.flatnonzero(rowless & is_group)
    group_codes = group_codes[_natural_order(labels[group_codes])]
    members = np.concatenate([group_codes, added, animal] if random_groups else [added, animal])
    listed = slice(len(members) - len(animal), None)

    place = np.full(len(labels) + 1, -1, np.int32)
    place[members] = np.arange(len(members))
    place[group_codes] = -1
    parents = np.full((len(members), 2), -1, np.int32)
    parents[listed] = place[given]
    order, generation = _sorted(parents, lambda path: labels[members[path]])
    parents = np.append(inverse_permutation(order), np.int32(-1))[parents[order]]

    from_group = None
    if len(group_codes):
        place[:] = -1
        place[group_codes] = np.arange(len(group_codes))
        from_group = np.full_like(parents, -1)
        from_group[listed] = place[given]
        from_group = from_group[order]
    shares = (0.5, 0.25 if grandsires else 0.5)
    if inbreeding:
        coefficients = descent.inbreeding(parents, shares, generation)
    else:
        coefficients = np.zeros(len(order))
    return Pedigree(
        ids=labels.take(members[order]),
        parents=parents,
        generation=generation,
        coefficients=coefficients,
        shares=shares,
        groups=labels[group_codes],
        from_group=from_group,
        random_groups=random_groups,
        counts={
            "parents with no row, added as founders": len(added),
            "repeated rows, merged": len(repeats),
        },
        notes=[] if inbreeding else ["Inbreeding is ignored."],
    )


def _coded(columns: list[pd.Series]) -> tuple[pd.Index, Ints]:
    """The distinct ids of all three columns, and each column's codes into them."""
    texts = [whole(_as_text(column)) for column in columns]
    codes, labels = factorize(texts[0].append(texts[1:]).values, len(texts[0]))
    return pd.Index(labels), codes.reshape(3, -1)


def _as_text(column: pd.Series) -> pd.Index:
    if column.dtype == "str":
        return pd.Index(column.array)
    factor = categories(column)
    return pd.Index(pd.api.extensions.take(factor.levels.values, factor.codes, allow_fill=True))


def _not_animals(
    labels: pd.Index, codes: Ints, unknown: Iterable[object], groups: Iterable[object] | None
) -> tuple[Flags, Flags]:
    """By code, with -1 last: whether it means an unknown parent, and whether a group."""
    absent = np.append(means_unknown(labels) | labels.isin(as_labels(list(unknown))), True)
    has_row = np.zeros(len(absent), bool)
    has_row[codes[0]] = True
    for code in np.flatnonzero(absent[:-1] & has_row[:-1]):
        # Where ids count from 0, that animal has a row which spells "unknown" another way.
        own = codes[1:, codes[0] == code]
        absent[code] = not labels[code].isdigit() or bool((own == code).any())
    if groups is not None:
        return absent, np.append(labels.isin(as_labels(list(groups))), False)
    is_group = np.zeros(len(absent), bool)
    rowless = np.flatnonzero(~has_row[:-1])
    negative = rowless[np.asarray(labels[rowless].str.fullmatch(r"-\d+"), bool)]
    if len(negative) == 1:  # one group that holds every unknown parent, or -9, is only a spelling
        absent[negative] |= not labels[negative[0]].strip("-9") or not absent[codes[1:]].any()
    is_group[negative] = ~absent[negative]
    return absent, is_group


def _animal_rows(
    labels: pd.Index, codes: Ints, absent: Flags, is_group: Flags, where: Callable[[int], str]
) -> Ints:
    nobody = absent | is_group
    empty = np.flatnonzero(nobody[codes[0]])
    if (orphans := empty[~nobody[codes[1:, empty]].all(axis=0)]).size:
        code = codes[0, orphans[0]]
        who = "no animal id" if code < 0 else f"the id {labels[code]!r}, which is not an animal's"
        raise InputError(f"{where(orphans[0])} has parents but {who}")
    if len(empty) == codes.shape[1]:
        raise InputError("the pedigree has no animals")
    return np.flatnonzero(~nobody[codes[0]])


def _repeats(
    labels: pd.Index,
    codes: Ints,
    rows: Ints,
    animal: Ints,
    given: Ints,
    where: Callable[[int], str],
) -> Ints:
    """Which of the rows list an animal again. They must give it the same parents."""
    first = np.full(len(labels) + 1, -1, np.int32)
    first[animal[::-1]] = np.arange(len(rows), dtype=np.int32)[::-1]
    repeats = np.flatnonzero(first[animal] != np.arange(len(rows)))
    conflicts = repeats[(given[repeats] != given[first[animal[repeats]]]).any(axis=1)]
    if len(conflicts) == 0:
        return repeats

    def told(row: int) -> str:
        sire, dam = (labels[code] if code >= 0 else "" for code in codes[1:, row])
        return f"{where(row)} gives {sire!r} and {dam!r}"

    code = animal[conflicts[0]]
    raise InputError(
        f"animal {labels[code]!r} has conflicting parents: "
        f"{told(rows[first[code]])}, but {told(rows[conflicts[0]])}"
    )


def _natural_order(names: pd.Index) -> Ints:
    """-1, -2, ..., -10; or the alphabet's order among names of equal length."""
    return np.array(sorted(range(len(names)), key=lambda i: (len(names[i]), names[i])), int)


def _sorted(parents: Ints, names: Callable[[Ints], pd.Index]) -> tuple[Ints, Ints]:
    """An order with parents first, the given one if that will do; and the generations."""
    generation, order = np.empty(len(parents), np.int32), np.empty(len(parents) + 1, np.int32)
    if length := descent.generations(parents, generation, order):
        path = order[:length]
        loop = names(path[int(np.argmax(path == path[-1])) :])
        shown = " -> ".join([*loop[:100], "...", loop[-1]] if len(loop) > 101 else loop)
        raise InputError(
            f"the pedigree has a loop, in which each is the offspring of the next: {shown}"
        )
    return order[:-1], generation[order[:-1]]
