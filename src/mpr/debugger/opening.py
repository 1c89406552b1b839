"""Which view a path gets: a run, recorded conversations, or a log."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mpr.conversations.recorded import DAY, NAMESPACE
from mpr.errors import InputError
from mpr.runs.folder import HEADER

if TYPE_CHECKING:
    from mpr.debugger.conversations.listing import ConversationsView

MEMORY_MARKER, SUFFIX = "mpr-memory.json", "-conversations"


def is_run(path: Path | None) -> bool:
    """A folder that is nothing else counts as a run, whose reader says what is wrong with it."""
    if path is None or path.is_file():
        return path is not None and path.name == HEADER
    if (path / HEADER).exists():
        return True
    if (path / MEMORY_MARKER).exists() or _root(path) or _beside(path):
        return False
    if not path.is_dir():
        raise InputError(f"{path} is not a run folder, a log or a memory: it does not exist.")
    from mpr.conversations.readers.sources import SUFFIXES

    logs = any(each.suffix.lower() in SUFFIXES for each in path.iterdir())
    return not logs or any(path.glob(f"*/{HEADER}"))


def open_conversations(
    path: Path | None, flags: Mapping[str, Any], kept: Path | None = None, by: str | None = None
) -> "ConversationsView":
    """No conversation is read yet. `kept` is the folder of a memory that has none beside it."""
    from mpr.config import load_config
    from mpr.conversations.feedback import Feedback
    from mpr.conversations.store import beside
    from mpr.debugger.conversations.listing import ConversationsView
    from mpr.debugger.conversations.review import Review
    from mpr.debugger.conversations.sources import LogSource, RecordedSource, Source
    from mpr.rule import key_of

    root = path and _root(path)
    if path and not root and ((path / MEMORY_MARKER).exists() or _beside(path)):
        if flags.get("memory") and Path(flags["memory"]).resolve() != path.resolve():
            raise InputError(f"{path} is a memory, and --memory names another. Drop one.")
        flags, path = {**flags, "memory": str(path)}, None
    elif root and root.name.endswith(SUFFIX) and not flags.get("memory"):
        flags = {**flags, "memory": str(root).removesuffix(SUFFIX)}
    config = load_config(flags)
    home = root or kept or beside(config.memory)
    source: Source
    if path and not root:
        source = LogSource(path, Feedback(home, config.namespace or "default") if home else None)
        return ConversationsView(path.resolve().name, source, Review(source, config, by), home)
    if home is None:
        raise InputError(
            "Name a run, a log or a memory's folder. A server's conversations are in the folder "
            "that the application gave as `conversations=`."
        )
    if not home.is_dir() and not (config.memory and Path(config.memory).expanduser().exists()):
        raise InputError(f"There is no memory at {config.memory}, and no {home}. Check the path.")
    inner = path.resolve().relative_to(home).parts if path else ()
    named = config.namespace and key_of(config.namespace)
    if inner and flags.get("namespace") and named != inner[0]:
        raise InputError(f"{path} belongs to another namespace than {config.namespace!r}.")
    folders = sorted(home.glob(inner[0] if inner else named or NAMESPACE))
    source = RecordedSource(folders, inner[1] if inner[1:] else None)
    if len(folders) == 1 and folders[0].name != (named or key_of("default")):
        config = load_config({**flags, "namespace": source.namespace_of(folders[0])})
    name = " · ".join(filter(None, [home.name.removesuffix(SUFFIX), config.namespace, *inner[1:]]))
    return ConversationsView(name, source, Review(source, config, by), home)


def _root(path: Path) -> Path | None:
    """The folder of all recorded turns, given that, a namespace's folder or a day's."""
    path = path.resolve()
    if path.match(f"{NAMESPACE}/{DAY}") and path.is_dir():
        return path.parents[1]
    if path.match(NAMESPACE) and any(path.glob(DAY)):
        return path.parent
    named = path.name.endswith(SUFFIX) and path.is_dir() and any(path.glob(NAMESPACE))
    return path if named or any(path.glob(f"{NAMESPACE}/{DAY}")) else None


def _beside(path: Path) -> bool:
    """An agent that has learned nothing yet has conversations, and no memory on disk."""
    return Path(f"{path.resolve()}{SUFFIX}").is_dir()
