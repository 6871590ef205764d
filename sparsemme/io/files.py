"""Bytes in and out: bounded decompression, decoding, and writes that cannot be left half done."""

from __future__ import annotations

import gzip
import os
import unicodedata
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from io import BufferedReader
from pathlib import Path

from sparsemme.errors import InputError, SparseMMEError
from sparsemme.linalg.machine import reserve

FREE_SIZE = 100_000_000  # bytes that any compressed file may expand to
MAX_RATIO = 200  # beyond them, how many times its own size
PIECE = 1 << 22  # bytes unzipped between checks
ENCODINGS = ["ascii", "utf_8", "utf_16", "cp1252", "latin_1"]

FilePath = str | os.PathLike[str]


@contextmanager
def file_errors(verb: str, path: FilePath) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot {verb} {path}: {reason}") from None


@contextmanager
def library_errors(path: FilePath, kind: str) -> Iterator[None]:
    """Around another library's reader, each of which has its own kinds of error."""
    try:
        yield
    except SparseMMEError:
        raise
    except Exception as error:
        raise InputError(f"cannot read {path} as {kind}: {error}") from error


def check_expansion(path: FilePath, packed: int, unpacked: int, held: float = 4.0) -> None:
    """`held` is the memory that the reader takes for each byte."""
    if unpacked > max(FREE_SIZE, MAX_RATIO * packed):
        raise InputError(
            f"{path} expands to over {FREE_SIZE // 10**6} MB and over {MAX_RATIO} times its size, "
            "which is the limit; if it is genuine, unpack it first"
        )
    reserve(held * unpacked, f"reading {path}")


def check_archive(path: FilePath, archive: zipfile.ZipFile) -> None:
    unpacked = sum(member.file_size for member in archive.infolist())
    check_expansion(path, os.stat(path).st_size, unpacked)


def unzipped_suffix(path: FilePath) -> str:
    return Path(os.fspath(path).lower().removesuffix(".gz")).suffix


def is_gzip(file: BufferedReader) -> bool:
    return file.peek(2)[:2] == b"\x1f\x8b"


def _read_bytes(path: FilePath) -> bytes:
    with file_errors("read", path), open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        check_expansion(path, size, size)
        if not is_gzip(file):
            return file.read()
        stream = gzip.GzipFile(fileobj=file)
        pieces = []
        while piece := stream.read(PIECE):
            pieces.append(piece)
            check_expansion(path, file.tell(), len(pieces) * PIECE)
        return b"".join(pieces)


def read_text(path: FilePath, encoding: str | None = None) -> str:
    """A file's text, unzipped if need be, with every line ending in a newline."""
    from charset_normalizer import from_bytes

    content = _read_bytes(path)
    try:
        guess = partial(from_bytes, cp_isolation=ENCODINGS, threshold=10, enable_fallback=False)
        text = content.decode(encoding) if encoding else str(guess(content).best() or "")
    except (LookupError, ValueError) as error:
        raise InputError(f"cannot decode {path}: {error}") from None
    if "\0" in text or not text.strip():
        problem = f"not a text file in {encoding}" if encoding else "not a text file"
        raise InputError(f"{path} is {problem if content.strip() else 'empty'}")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    text = unicodedata.normalize("NFC", text)  # an accent may be stored apart from its letter
    ending = "" if text.endswith("\n") else "\n"
    return text.lstrip("\ufeff").rstrip("\x1a") + ending


@contextmanager
def replacing(path: FilePath) -> Iterator[Path]:
    """A scratch path beside the target, which takes its place only once it is complete."""
    target = Path(path)
    scratch = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.part")
    with file_errors("write", path):
        try:
            yield scratch
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)
