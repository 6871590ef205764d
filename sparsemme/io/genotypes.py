"""Genotypes from PLINK, VCF and BLUPF90 files and from tables, packed as they are read."""

from __future__ import annotations

import gzip
import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sparsemme.arrays import Ints
from sparsemme.errors import InputError, optional
from sparsemme.io.files import (
    check_expansion,
    file_errors,
    is_gzip,
    library_errors,
    unzipped_suffix,
)
from sparsemme.io.pedigrees import usual_column
from sparsemme.io.tables import Needs, as_table
from sparsemme.linalg.machine import limits
from sparsemme.relationships.calls import MISSING, Calls, blocks, pack
from sparsemme.relationships.genotypes import Genotypes, quality_control
from sparsemme.relationships.matrix import distinct_labels

ANIMALS = 256  # read at a time; a multiple of four
_DIGITS = np.full(256, 255, np.uint8)
_DIGITS[list(b"01259")] = [0, 1, 2, MISSING, MISSING]


def genotypes(
    source: Any,
    *,
    min_frequency: float = 0.05,
    call_rate: float = 0.9,
    animal_call_rate: float = 0.9,
) -> Genotypes:
    """Read and check genotypes. A threshold of 0 turns its check off.

    source: a table indexed by id with a column a marker, or the path of one; or of a PLINK .bed
        or .raw file, a VCF file, or BLUPF90's SNP file.
    """
    with limits():
        return quality_control(read_calls(source), min_frequency, call_rate, animal_call_rate)


def read_calls(source: Any) -> Calls:
    if isinstance(source, Genotypes):
        return source.calls
    if not isinstance(source, str | os.PathLike):
        return _from_table(as_table(source, Needs(ids=None)).frame)
    path = Path(source)
    with file_errors("read", path):
        if not path.exists() and Path(f"{path}.bed").exists():
            path = Path(f"{path}.bed")
        path.stat()
    suffix = unzipped_suffix(path)
    with library_errors(path, "genotypes"):
        if suffix == ".bed":
            return _from_bed(path)
        if suffix in (".vcf", ".bcf"):
            return _from_vcf(path)
        _, line = next(_lines(path), (0, b""))
        first = line.split()
        if [name.upper() for name in first[:2]] == [b"FID", b"IID"]:
            return _from_raw(path)
        if len(first) == 2 and first[1].isdigit():
            return _from_snp_file(path)
    return _from_table(as_table(path, Needs(ids=None)).frame, ids_first=True)


def _calls(
    packed: list[Ints], axis: int, ids: Any, markers: Any, counted: Any = None, other: Any = None
) -> Calls:
    """Joins blocks of animals (axis 0) or of markers (axis 1)."""
    if len(ids) == 0 or len(markers) == 0:
        raise InputError("the genotypes have no animals, or no markers")

    def alleles(given: Any) -> list[str]:
        if given is None:
            return [""] * len(markers)
        return ["" if allele in ("0", ".") else allele for allele in map(str, given)]

    calls = np.concatenate(packed, axis)
    ids, markers = distinct_labels(ids), distinct_labels(markers)
    return Calls(calls, ids, markers, alleles(counted), alleles(other))


def _checked(table: pd.DataFrame) -> Ints:
    """Rows of a table as calls. 5 and 9 are BLUPF90's and PLINK's codes for a missing one."""
    values = table.to_numpy()
    if values.dtype.kind not in "iuf":
        values = pd.to_numeric(values.ravel(), errors="coerce").astype(float).reshape(values.shape)
        values[np.isnan(values) & table.notna().to_numpy()] = -1
    if values.dtype.kind != "f" and values.min() >= 0 and values.max() <= 2:
        return np.asarray(values)
    missing = np.isnan(values) | (values == 5) | (values == 9)
    bad = ~missing & (values != 0) & (values != 1) & (values != 2)
    if bad.any():
        i, j = np.argwhere(bad)[0]
        raise InputError(
            f"animal {table.index[i]} has {table.iat[i, j]} at marker {table.columns[j]}; "
            "a call is 0, 1, 2 or missing"
        )
    return np.where(missing, MISSING, values)


def _from_table(table: pd.DataFrame, ids_first: bool = False) -> Calls:
    if isinstance(table.index, pd.RangeIndex) and table.shape[1]:
        first = table.columns[0]
        if ids_first or table.dtypes.iloc[0].kind == "O" or usual_column([str(first)], "animal"):
            table = table.set_index(first)
    starts = range(0, 0 if table.empty else len(table), ANIMALS)
    packed = [pack(_checked(table.iloc[low : low + ANIMALS])) for low in starts]
    return _calls(packed, 0, table.index, table.columns)


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    with open(path, "rb") as file:
        stream = gzip.GzipFile(fileobj=file) if is_gzip(file) else file
        total = 0
        for number, line in enumerate(iter(lambda: stream.readline(1 << 26), b""), 1):
            total += len(line)
            check_expansion(path, file.tell(), total, held=1 / 4)
            if line.strip():
                yield number, line.removeprefix(b"\xef\xbb\xbf")


def _batches(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    source = iter(items)
    return iter(lambda: list(islice(source, size)), [])


def _from_snp_file(path: Path) -> Calls:
    ids, packed, width = [], [], 0
    for batch in _batches(_lines(path), ANIMALS):
        rows = []
        for number, line in batch:
            fields = line.split()
            rows.append(_DIGITS[np.frombuffer(fields[-1], np.uint8)])
            width = width or len(rows[0])
            if len(fields) != 2 or len(rows[-1]) != width or rows[-1].max() > MISSING:
                raise InputError(
                    f"line {number} of {path} is not an id and {width:,} digits 0, 1, 2 or 5"
                )
            ids.append(fields[0].decode())
        packed.append(pack(np.array(rows)))
    return _calls(packed, 0, ids, range(1, width + 1))


def _from_raw(path: Path) -> Calls:
    ids, packed, names = [], [], []
    with pd.read_csv(
        path, sep=r"\s+", index_col=1, converters={1: str}, chunksize=4 * ANIMALS, low_memory=False
    ) as tables:
        for table in tables:
            names = [name for name in table.columns[5:] if not name.endswith("_HET")]
            ids += list(table.index)
            packed.append(pack(_checked(table[names])))
    markers, _, alleles = zip(*(name.rpartition("_") for name in names), strict=True)
    return _calls(packed, 0, ids, markers, [allele.partition("(")[0] for allele in alleles])


def _named(names: Iterable[Any], chromosomes: Iterable[Any], places: Iterable[Any]) -> list[str]:
    """A marker with no name takes that of its place."""
    return [
        name if name not in (None, ".") else f"{c}:{p}"
        for name, c, p in zip(names, chromosomes, places, strict=True)
    ]


def _from_bed(path: Path) -> Calls:
    """PLINK separates the fields of a .bim by any blanks, and bed-reader only by tabs."""
    open_bed = optional("bed_reader", "genotypes").open_bed
    fam, bim = (
        pd.read_csv(path.with_suffix(own), sep=r"\s+", header=None, dtype=str, na_filter=False)
        for own in (".fam", ".bim")
    )
    with open_bed(path, len(fam), len(bim)) as bed:
        read = (
            bed.read(np.s_[:, span], dtype="int8", order="C") for span in blocks(len(fam), len(bim))
        )
        packed = [pack(np.where(calls < 0, MISSING, calls)) for calls in read]
    return _calls(packed, 1, fam[1], _named(bim[1], bim[0], bim[3]), bim[4], bim[5])


def _from_vcf(path: Path) -> Calls:
    """ALT is counted. A site with several ALT alleles is all missing, so the checks remove it."""
    vcf = optional("cyvcf2", "genotypes").VCF(str(path), gts012=True, strict_gt=True)
    sites = []

    def calls(site: Any) -> Ints:
        sites.append((site.ID, site.CHROM, site.POS, ",".join(site.ALT), site.REF))
        return np.where(len(site.ALT) > 1, MISSING, site.gt_types).astype(np.uint8)

    packed = [pack(np.array(batch).T) for batch in _batches(map(calls, vcf), 1024)]
    names, chromosomes, places, counted, other = zip(*sites, strict=True)
    return _calls(packed, 1, vcf.samples, _named(names, chromosomes, places), counted, other)
