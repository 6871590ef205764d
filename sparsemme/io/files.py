"""Bytes in and out: bounded decompression, decoding, and writes that cannot be left half done."""

from __future__ import annotations

import gzip
import os
import unicodedata
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from sparsemme.errors import InputError
from sparsemme.linalg.machine import reserve

FREE_SIZE = 100_000_000  # bytes that any compressed file may expand to
MAX_RATIO = 200  # beyond them, how many times its own size
ENCODINGS = ["ascii", "utf_8", "utf_16", "cp1252", "latin_1"]

FilePath = str | os.PathLike[str]


@contextmanager
def file_errors(verb: str, path: FilePath) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"cannot {verb} {path}: {getattr(error, 'strerror', 0) or error}"
        ) from None


def check_expansion(path: FilePath, packed: int, unpacked: int, held: float = 4.0) -> None:
    """`held` is the memory that the reader takes for each byte."""
    if unpacked > max(FREE_SIZE, MAX_RATIO * packed):
        raise InputError(
            f"{path} expands to over {FREE_SIZE // 10**6} MB and over {MAX_RATIO} times its size, "
            "which is the limit; if it is genuine, unpack it first"
        )
    reserve(held * unpacked, f"reading {path}")


def read_text(path: FilePath, encoding: str | None = None) -> str:
    """A file's text, unzipped if need be, with every line ending in a newline."""
    from charset_normalizer import from_bytes

    with file_errors("read", path), open(path, "rb") as file:
        check_expansion(path, size := os.fstat(file.fileno()).st_size, size)
        if file.peek(2)[:2] != b"\x1f\x8b":
            content = file.read()
        else:
            pieces, unpacked = [], gzip.GzipFile(fileobj=file)
            while piece := unpacked.read(1 << 22):
                pieces.append(piece)
                check_expansion(path, file.tell(), len(pieces) << 22)
            content = b"".join(pieces)
    try:
        guess = partial(from_bytes, cp_isolation=ENCODINGS, threshold=10, enable_fallback=False)
        text = content.decode(encoding) if encoding else str(guess(content).best() or "")
    except (LookupError, ValueError) as error:
        raise InputError(f"cannot decode {path}: {error}") from None
    if "\0" in text or not text.strip():
        problem = "not a text file" + f" in {encoding}" * bool(encoding)
        raise InputError(f"{path} is {problem if content.strip() else 'empty'}")
    text = text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
    text = unicodedata.normalize("NFC", text)  # an accent may be stored apart from its letter
    return text.lstrip("\ufeff").rstrip("\x1a") + "\n" * (not text.endswith("\n"))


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
