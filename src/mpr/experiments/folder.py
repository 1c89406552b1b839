"""An experiment's folder: ordinary runs, each with a label beside it."""

import json
from pathlib import Path

from pydantic import BaseModel, ValidationError

from mpr.errors import InputError, StorageError
from mpr.experiments.plan import Phase, Plan
from mpr.files import write_whole
from mpr.records import Json
from mpr.runs.folder import HEADER, Run

MANIFEST = "experiment.json"


class Label(BaseModel):
    """What a run is to its experiment. One file a run, so that arms can be played side by side."""

    phase: Phase
    method: str
    place: int = 0
    """Orders the tables: built-in methods, then arms as the protocol lists them."""
    seed: int
    rules: str
    """Where its rules came from, in words."""
    training: str | None = None
    given: bool = False
    """Its rules were made outside the experiment."""
    command: str


def run_path(out: Path, seed: int, phase: Phase, name: str) -> Path:
    return out / f"seed-{seed}" / phase / name


def memory_path(out: Path, seed: int, training: str) -> Path:
    return out / f"seed-{seed}" / "memory" / training


def claim(out: Path, plan: Plan) -> None:
    """Start the folder, or check that its runs and the planned ones can share a table."""
    actor = plan.config.role("actor")
    identity = plan.protocol.model_dump(exclude={"methods", "arms", "seed", "seeds", "settings"})
    identity |= {"protocol": Path(plan.name).name, "actor": actor and actor.model}
    identity |= plan.protocol.shared_settings().model_dump(exclude={"attempts"})
    if out.exists() and not (out / MANIFEST).exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an experiment. Name a new or empty folder.")
    if not any(out.glob(f"seed-*/*/*/{HEADER}")):
        write_file(out / MANIFEST, json.dumps(identity, indent=1))
    changes = [
        f"{key} was {json.dumps(old)}, now {json.dumps(identity.get(key))}"
        for key, old in manifest(out).items()
        if old != identity.get(key)
    ]
    if changes:
        raise InputError(
            f"{out} holds an experiment with other settings: {'; '.join(changes)}. "
            "Repeat its settings to go on with it, or use another --out."
        )


def manifest(out: Path) -> Json:
    try:
        return dict(json.loads((out / MANIFEST).read_bytes()))
    except (OSError, ValueError, TypeError):
        raise InputError(f"{out} has no readable {MANIFEST}. Name an experiment's --out.") from None


def write_label(out: Path, label: Label) -> None:
    path = run_path(out, label.seed, label.phase, label.method).with_suffix(".json")
    if not path.exists():
        write_file(path, label.model_dump_json(indent=1))


def labelled_runs(out: Path) -> list[tuple[Label, Run]]:
    found = []
    for path in sorted(out.glob("seed-*/*/*.json")):
        if (path.with_suffix("") / HEADER).exists():
            try:
                label = Label.model_validate_json(path.read_bytes())
            except ValidationError:
                raise InputError(f"{path} is damaged. Delete it and repeat the command.") from None
            found.append((label, Run(path.with_suffix(""))))
    return sorted(found, key=lambda each: each[0].seed)


def write_file(path: Path, content: str | bytes) -> None:
    try:
        write_whole(path, content.encode() if isinstance(content, str) else content, parents=True)
    except OSError as error:
        raise StorageError(
            f"Cannot write {path}: {error.strerror}. Mend that, then repeat the command."
        ) from error
