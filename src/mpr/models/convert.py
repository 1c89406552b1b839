"""Converting a SmolLM2-style model from safetensors to GGUF, with NumPy alone."""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors
from numpy.typing import NDArray

from mpr.errors import InputError
from mpr.records import Json

QUANTIZATION = gguf.GGMLQuantizationType.Q8_0


def check_convertible(folder: Path, name: str) -> None:
    """Another architecture or tokenizer would load, and then write nonsense."""
    config, tokenizer = _read(folder / "config.json"), _read(folder / "tokenizer.json")
    steps = (tokenizer.get("pre_tokenizer") or {}).get("pretokenizers", [])
    if not (
        config.get("model_type") == "llama"
        and not config.get("rope_scaling")
        and [step["type"] for step in steps] == ["Digits", "ByteLevel"]
        and _chat_template(folder)
    ):
        raise InputError(
            f"Only SmolLM2-style chat models are converted here, and {name} is not one. "
            "Name a GGUF build: local:OWNER/REPOSITORY/FILE.gguf or local:PATH.gguf."
        )


def convert(folder: Path, target: Path) -> None:
    config = _read(folder / "config.json")
    writer = gguf.GGUFWriter(target, "llama")
    _add_shape(writer, config)
    _add_tokenizer(writer, folder, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for shard in sorted(folder.glob("model*.safetensors")):
        tensors = safetensors.deserialize(shard.read_bytes())  # type: ignore[no-untyped-call]
        for name, stored in sorted(tensors):
            values = _as_floats(stored)
            if count := heads.get(name.split(".")[-2]):
                values = _interleave(values, count)
            known = names.get_name(name, try_suffixes=(".weight",))
            assert known is not None, f"unknown tensor {name}"
            kind = QUANTIZATION if values.ndim == 2 else gguf.GGMLQuantizationType.F32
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
    special = {token["content"] for token in added if token["special"]}
    tokens = sorted(ids, key=ids.get)
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(_chat_template(folder))


def _chat_template(folder: Path) -> str:
    if (file := folder / "chat_template.jinja").exists():
        return file.read_text(encoding="utf-8")
    return str(_read(folder / "tokenizer_config.json").get("chat_template") or "")


def _as_floats(stored: Json) -> NDArray[np.float32]:
    values: NDArray[Any]
    if stored["dtype"] == "BF16":
        # NumPy has no bfloat16, which is the upper half of a float32.
        values = (np.frombuffer(stored["data"], "<u2").astype("<u4") << 16).view("<f4")
    else:
        values = np.frombuffer(stored["data"], {"F16": "<f2", "F32": "<f4"}[stored["dtype"]])
    return values.astype(np.float32, copy=False).reshape(stored["shape"])


def _interleave(weights: NDArray[np.float32], heads: int) -> NDArray[np.float32]:
    """llama.cpp rotates neighbouring rows of a head, where the hub's layout pairs its halves."""
    halves = weights.reshape(heads, 2, -1, weights.shape[1])
    return halves.swapaxes(1, 2).reshape(weights.shape)


def _read(path: Path) -> Json:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}
