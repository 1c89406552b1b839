"""Writing a file in one step."""

import os
import uuid
from pathlib import Path

DRAFT = ".draft"
"""How the name of an unfinished file ends. Only a killed writer leaves one behind."""


def write_whole(path: Path, data: bytes, *, parents: bool = False, durably: bool = False) -> None:
    """Other processes see all of the file or none of it. `durably` outlasts a power cut too."""
    if parents:
        path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}{DRAFT}")
    try:
        with draft.open("wb") as file:
            file.write(data)
            if durably:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
