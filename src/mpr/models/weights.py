"""Finding a local model's GGUF file: on disk, on the hub, or converted from safetensors once."""

from pathlib import Path

from filelock import FileLock
from huggingface_hub import hf_hub_download, list_repo_files, snapshot_download

from mpr.cache import cache_dir
from mpr.errors import InputError, ModelError, MprError
from mpr.models.convert import check_convertible, convert
from mpr.models.faults import redact
from mpr.text import one_line

_DESCRIPTION = ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]


def fetch(source: str) -> Path:
    """Once a model is in the cache, this needs no network."""
    if Path(source).is_file():
        with Path(source).open("rb") as file:
            if file.read(4) != b"GGUF":
                raise InputError(f"{source} is not a GGUF file. Name one, or a hub repository.")
        return Path(source)
    target = cache_dir() / "models" / f"{source.replace('/', '--')}.v1.gguf"
    try:
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{target}.lock"):
                if not target.exists():
                    _build(source, target)
    except MprError:
        raise
    except Exception as error:
        raise ModelError(
            f"Cannot fetch the model {source} into {target.parent}. Check its name, the network "
            "and the free space, or name a file with local:PATH.gguf. "
            f"({one_line(redact(str(error), []), 200)})",
            final=True,
        ) from None
    return target


def _build(source: str, target: Path) -> None:
    draft = target.with_suffix(".part")
    draft.unlink(missing_ok=True)
    owner, name, *file = source.split("/", 2)
    repository = f"{owner}/{name}"
    if not file and "gguf" in name.lower():
        file = [_pick(repository, list_repo_files(repository))]
    if file:
        draft.symlink_to(hf_hub_download(repository, file[0]))
    else:
        # The small files first, so that a model that cannot be converted is refused at once.
        check_convertible(Path(snapshot_download(repository, allow_patterns=_DESCRIPTION)), source)
        folder = snapshot_download(repository, allow_patterns=["model*.safetensors"])
        convert(Path(folder), draft)
    draft.replace(target)


def _pick(repository: str, files: list[str]) -> str:
    whole = [f for f in files if f.endswith(".gguf") and "-of-" not in f and "mmproj" not in f]
    usual = [file for kind in ("q4_k_m", "q8_0") for file in whole if kind in file.lower()]
    if not usual and len(whole) != 1:
        raise InputError(f"Name one file of that repository: local:{repository}/FILE.gguf.")
    return (usual or whole)[0]
