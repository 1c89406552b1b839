"""Files that are written in one step."""

import os
from pathlib import Path

DRAFT = ".draft"
"""How the name of an unfinished file ends. Only a killed writer leaves one behind."""


def write_whole(
    path: str | Path, data: bytes, *, parents: bool = False, durably: bool = False
) -> None:
    """Other processes see all of the file or none of it. `durably` outlasts a power cut too."""
    folder = Path(path).parent
    if parents:
        folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f".{os.urandom(16).hex()}{DRAFT}"
    try:
        write(draft, data, durably=durably)
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def write(path: str | Path, data: bytes, *, append: bool = False, durably: bool = False) -> None:
    """What one call appends does not mix with what another process does."""
    with Path(path).open("ab" if append else "wb", buffering=0) as file:
        while data:
            data = data[file.write(data) :]
        if durably:
            os.fsync(file.fileno())
