"""Fetching the official text games: one archive, with no vision model and no trajectories."""

import shutil
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath

import httpx
from filelock import FileLock, Timeout

from mpr.environments.alfworld import games
from mpr.errors import InputError, StorageError
from mpr.text import one_line

GAMES_URL = "https://github.com/alfworld/alfworld/releases/download/0.4.0/json_2.1.2_tw-pddl.zip"
MAX_BYTES = 2_000_000_000
"""For the archive, and again for what it unpacks to."""
_ARCHIVE = ".games.zip.part"

Report = Callable[[int, int | None], None]
"""Called with the bytes so far and the total, where the server gives one."""


def destination(data: str | Path | None) -> Path:
    """The folder that will hold the splits."""
    folder = games.named_folder(data) or games.download_folder()
    if games.is_split(folder):
        return folder.parent
    return (
        folder
        if folder.name == games.RELEASE or games.splits_in(folder)
        else folder / games.RELEASE
    )


def is_complete(root: Path) -> bool:
    """It holds games, and no download into it was broken off."""
    return bool(games.splits_in(root)) and not (root / _ARCHIVE).exists()


def download(root: Path, url: str, report: Report) -> int:
    """Put the archive's splits in `root`, and return how many game files it held."""
    archive = root / _ARCHIVE
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / ".download.lock", timeout=0):
            _fetch(url, archive, report)
            count = _unpack(archive, root)
            archive.unlink()
    except Timeout as error:
        raise InputError(f"Another download into {root} is running. Wait for it.") from error
    except OSError as error:
        raise StorageError(
            f"Cannot write to {root}: {error.strerror}. Free some space, or name another "
            "folder with --data."
        ) from error
    return count


def _fetch(url: str, archive: Path, report: Report) -> None:
    have = archive.stat().st_size if archive.exists() else 0
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    try:
        with httpx.stream("GET", url, headers=headers, follow_redirects=True, timeout=30) as reply:
            if have and reply.status_code == httpx.codes.REQUESTED_RANGE_NOT_SATISFIABLE:
                return  # All of it is here already; unpacking checks that.
            reply.raise_for_status()
            resumed = reply.status_code == httpx.codes.PARTIAL_CONTENT
            _save(reply, archive, have if resumed else 0, report)
    except (httpx.InvalidURL, httpx.UnsupportedProtocol) as error:
        raise InputError(f"{one_line(url, 200)} is not an http(s) URL. Correct --url.") from error
    except httpx.HTTPStatusError as error:
        raise StorageError(
            f"{url} answered with HTTP {error.response.status_code}. "
            "Try again later, or name a mirror with --url."
        ) from error
    except httpx.HTTPError as error:
        raise StorageError(
            f"The download from {url} stopped: {one_line(str(error) or 'timed out', 120)}. "
            "Check the connection and run the same command again; it resumes."
        ) from error


def _save(reply: httpx.Response, archive: Path, have: int, report: Report) -> None:
    length = reply.headers.get("Content-Length", "")
    total = have + int(length) if length.isdecimal() else None
    with archive.open("ab" if have else "wb") as file:
        for chunk in reply.iter_bytes():
            have += len(chunk)
            if max(have, total or 0) > MAX_BYTES:
                raise _refuse(archive, f"it is over the limit of {MAX_BYTES:,} bytes")
            file.write(chunk)
            report(have, total)


def _unpack(archive: Path, root: Path) -> int:
    """Unpacks aside first, so that a broken-off run never leaves a split with games missing."""
    staging = root / ".unpacking"
    shutil.rmtree(staging, ignore_errors=True)
    try:
        with zipfile.ZipFile(archive) as zipped:
            members = _game_members(zipped)
            for member in members:
                path = staging.joinpath(*PurePosixPath(member.filename).parts[-4:])
                path.parent.mkdir(parents=True, exist_ok=True)
                with zipped.open(member) as source, path.open("wb") as target:
                    shutil.copyfileobj(source, target)
        for split in sorted(staging.iterdir()):
            _merge(split, root / split.name)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise _refuse(archive, str(error)) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return len(members)


def _game_members(zipped: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    members = []
    for member in zipped.infolist():
        path = PurePosixPath(member.filename)
        if path.is_absolute() or ".." in path.parts or "\\" in member.filename:
            raise zipfile.BadZipFile(f"{member.filename} points outside its folder")
        if path.name == games.GAME_FILE and len(path.parts) >= 4:
            members.append(member)
    if not members:
        raise zipfile.BadZipFile("it holds no game")
    if sum(member.file_size for member in members) > MAX_BYTES:
        raise zipfile.BadZipFile(f"it unpacks to over {MAX_BYTES:,} bytes")
    return members


def _merge(source: Path, target: Path) -> None:
    if source.is_dir() and target.is_dir():
        for child in list(source.iterdir()):
            _merge(child, target / child.name)
    else:
        source.replace(target)


def _refuse(archive: Path, reason: str) -> StorageError:
    archive.unlink(missing_ok=True)
    return StorageError(
        f"The download is not a sound archive of games: {one_line(reason, 160)}. "
        "It was discarded. Run the same command again, or name a mirror with --url."
    )
