"""The folder for what can be made again: translations, practice games, downloads and models."""

import os
import uuid
from pathlib import Path

from platformdirs import user_cache_path


def cache_dir() -> Path:
    named = os.environ.get("MPR_CACHE_DIR")
    return (Path(named).expanduser() if named else user_cache_path("mpr")).absolute()


def write_whole(path: Path, data: bytes) -> None:
    """Other processes see all of the file or none of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
