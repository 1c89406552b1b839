"""Small files, read and written in one step.

A guarded agent does this several times a turn. Python's buffered files and `Path` would cost it
more than the system calls do, so these use neither.
"""

# ruff: noqa: PTH103, PTH105, PTH108, PTH118, PTH120

import os
from contextlib import suppress
from pathlib import Path

DRAFT = ".draft"
"""How the name of an unfinished file ends. Only a killed writer leaves one behind."""
_BINARY = getattr(os, "O_BINARY", 0)


def write_whole(
    path: str | Path, data: bytes, *, parents: bool = False, durably: bool = False
) -> None:
    """Other processes see all of the file or none of it. `durably` outlasts a power cut too."""
    folder = os.path.dirname(path)
    if parents:
        os.makedirs(folder or ".", exist_ok=True)
    draft = os.path.join(folder, f".{os.urandom(16).hex()}{DRAFT}")
    try:
        write(draft, data, durably=durably)
        os.replace(draft, path)
    except BaseException:
        with suppress(FileNotFoundError):
            os.unlink(draft)
        raise


def write(path: str | Path, data: bytes, *, append: bool = False, durably: bool = False) -> None:
    """What one call appends does not mix with what another process does."""
    flags = os.O_WRONLY | os.O_CREAT | _BINARY | (os.O_APPEND if append else os.O_TRUNC)
    file = os.open(path, flags, 0o666)
    try:
        while data:
            data = data[os.write(file, data) :]
        if durably:
            os.fsync(file)
    finally:
        os.close(file)


def read_start(path: str | Path, size: int) -> bytes:
    file = os.open(path, os.O_RDONLY | _BINARY)
    try:
        return os.read(file, size)
    finally:
        os.close(file)
