"""Finding a local model's GGUF file: on disk, on the hub, or converted once from safetensors.

SmolLM2 and SmolLM3 are converted, with NumPy alone.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from filelock import FileLock
from gguf import GGMLQuantizationType as Precision
from huggingface_hub import hf_hub_download, list_repo_files, snapshot_download
from numpy.typing import NDArray

from mpr.config import cache_dir
from mpr.errors import InputError, ModelError, MprError
from mpr.models.faults import redact
from mpr.records import Json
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


class Family(NamedTuple):
    splits: list[str]
    """The steps of the hub's pre-tokenizer..."""
    pre_tokenizer: str
    """...and llama.cpp's name for them."""
    precision: Precision


# By architecture. On a CPU, speed follows the file's size, so the larger model gets 4 bits.
FAMILIES = {
    "llama": Family(["Digits", "ByteLevel"], "smollm", Precision.Q8_0),
    "smollm3": Family(["Split", "ByteLevel"], "smaug-bpe", Precision.Q4_0),
}


def check_convertible(folder: Path, name: str) -> None:
    """Another architecture or tokenizer would load, and then write nonsense."""
    config, tokenizer = _read(folder / "config.json"), _read(folder / "tokenizer.json")
    steps = (tokenizer.get("pre_tokenizer") or {}).get("pretokenizers", [])
    family = FAMILIES.get(config.get("model_type", ""))
    if not (
        family
        and not config.get("rope_scaling")
        and config.get("no_rope_layer_interval", 4) == 4  # Fixed in llama.cpp.
        and [step["type"] for step in steps] == family.splits
        and _chat_template(folder)
    ):
        raise InputError(
            f"Only SmolLM2 and SmolLM3 chat models are converted here, and {name} is not one. "
            "Name a GGUF build: local:OWNER/REPOSITORY/FILE.gguf or local:PATH.gguf."
        )


def convert(folder: Path, target: Path) -> None:
    config = _read(folder / "config.json")
    writer = gguf.GGUFWriter(target, config["model_type"])
    _add_shape(writer, config)
    _add_tokenizer(writer, folder, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for shard in sorted(folder.glob("model*.safetensors")):
        for name, values in _tensors(shard):
            if count := heads.get(name.split(".")[-2]):
                values = _interleave(values, count)
            known = names.get_name(name, try_suffixes=(".weight",))
            assert known is not None, f"unknown tensor {name}"
            # The word table also picks the next token, and suffers most from rounding.
            kind = FAMILIES[config["model_type"]].precision if "blk." in known else Precision.Q8_0
            kind = kind if values.ndim == 2 else Precision.F32
            writer.add_tensor(known, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_shape(writer: gguf.GGUFWriter, config: Json) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: Json) -> None:
    tokenizer = _read(folder / "tokenizer.json")
    added = tokenizer["added_tokens"]
    ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in added}
    kinds = {
        token["content"]: gguf.TokenType["CONTROL" if token["special"] else "USER_DEFINED"]
        for token in added
    }
    tokens = sorted(ids, key=ids.get)
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(FAMILIES[config["model_type"]].pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.get(token, gguf.TokenType.NORMAL) for token in tokens])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(_chat_template(folder))


def _chat_template(folder: Path) -> str:
    if (file := folder / "chat_template.jinja").exists():
        return file.read_text(encoding="utf-8")
    return str(_read(folder / "tokenizer_config.json").get("chat_template") or "")


def _tensors(shard: Path) -> Iterator[tuple[str, NDArray[np.float32]]]:
    """One at a time. The safetensors package reads bfloat16 only by copying the whole shard."""
    with shard.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
        for name in sorted(header.keys() - {"__metadata__"}):
            start, end = header[name]["data_offsets"]
            file.seek(8 + size + start)
            values = _as_floats(file.read(end - start), header[name]["dtype"])
            yield name, values.reshape(header[name]["shape"])


def _as_floats(data: bytes, kind: str) -> NDArray[np.float32]:
    values: NDArray[Any]
    if kind == "BF16":
        # NumPy has no bfloat16, which is the upper half of a float32.
        values = np.left_shift(np.frombuffer(data, "<u2"), 16, dtype="<u4").view("<f4")
    else:
        values = np.frombuffer(data, {"F16": "<f2", "F32": "<f4"}[kind])
    return values.astype(np.float32, copy=False)


def _interleave(weights: NDArray[np.float32], heads: int) -> NDArray[np.float32]:
    """llama.cpp rotates neighbouring rows of a head, where the hub's layout pairs its halves."""
    halves = weights.reshape(heads, 2, -1, weights.shape[1])
    return halves.swapaxes(1, 2).reshape(weights.shape)


def _read(path: Path) -> Json:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}
