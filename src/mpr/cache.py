"""The folder for what can be made again: translations, practice games, downloads and models."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_dir() -> Path:
    named = os.environ.get("MPR_CACHE_DIR")
    return (Path(named).expanduser() if named else user_cache_path("mpr")).absolute()
