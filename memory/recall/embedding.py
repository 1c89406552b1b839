"""Turning text into vectors: the default model, and any LangChain `Embeddings`."""

import json
import os
import threading
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from langchain_core.embeddings import Embeddings
from numpy.typing import NDArray

from mpr.errors import InputError, ModelError, MprError
from mpr.forks import renew_after_fork
from mpr.models.spec import ModelConfig, key_variable, provider_of
from mpr.text import one_line

Vector = NDArray[np.float32]

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
# Pinned, since stored vectors must stay comparable with new ones.
_REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
_WEIGHTS = "onnx/model_quantized.onnx"
_MAX_TOKENS = 256


class MiniLM(Embeddings):
    """all-MiniLM-L6-v2 on ONNX Runtime. It loads on first use, and downloads once (23 MB)."""

    model = DEFAULT_MODEL

    def __init__(self) -> None:
        self._loaded: tuple[Any, Any] | None = None
        self.after_fork()
        renew_after_fork(self)

    def after_fork(self) -> None:
        """The session has no threads, so it works in a child as it is."""
        self._lock = threading.Lock()

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        # One at a time: in a batch, padding and quantisation make a vector depend on the others.
        return [self.embed_query(text) for text in texts]

    def embed_query(self, text: str) -> list[float]:
        with self._lock:
            tokenizer, session = self._loaded = self._loaded or _load()
        ids = np.array([tokenizer.encode(text).ids], dtype=np.int64)
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        mean = session.run(None, inputs)[0][0].mean(axis=0)
        vector: list[float] = (mean / np.linalg.norm(mean)).tolist()
        return vector


def _load() -> tuple[Any, Any]:
    # Read on import. Its telemetry has a thread, for want of which a forked child aborts at exit.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime
    from tokenizers import Tokenizer

    # Set in the JSON, which tokenizers reads alike before and after its version 1.
    spec = json.loads(Path(_fetch("tokenizer.json")).read_bytes())
    spec["padding"], spec["truncation"]["max_length"] = None, _MAX_TOKENS
    tokenizer: Any = Tokenizer.from_str(json.dumps(spec))
    if hasattr(tokenizer, "compile"):
        tokenizer = tokenizer.compile()
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    # With one thread there is no pool, whose spinning would starve a local model.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    providers = ["CPUExecutionProvider"]
    return tokenizer, onnxruntime.InferenceSession(_fetch(_WEIGHTS), options, providers=providers)


def _fetch(name: str) -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(DEFAULT_MODEL, name, revision=_REVISION)
    if isinstance(cached, str):
        return cached
    try:
        return hf_hub_download(DEFAULT_MODEL, name, revision=_REVISION)
    except Exception as error:
        raise ModelError(
            f"Cannot download the embedder {DEFAULT_MODEL} ({type(error).__name__}). Connect to "
            "the Hugging Face hub once, or name another under [embedder] in mpr.toml.",
            final=True,
        ) from error


@cache
def default_embeddings() -> MiniLM:
    """One copy of the default model for the whole process."""
    return MiniLM()


def open_embeddings(config: ModelConfig | None) -> Embeddings:
    """The embedder that the [embedder] table names. Nothing is loaded or called yet."""
    if config is None or (config.model in ("local", DEFAULT_MODEL) and not config.base_url):
        return default_embeddings()
    model = config.model
    if model.startswith("openai:") or (config.base_url and not provider_of(model)):
        return _openai(config)
    from langchain.embeddings import init_embeddings

    options: dict[str, Any] = {"base_url": config.base_url} if config.base_url else {}
    try:
        return init_embeddings(model, **options)
    except (ImportError, ValueError) as error:
        raise InputError(
            f"Cannot use the embedder {model!r}: {one_line(str(error), 200)} "
            "Under [embedder], write model as provider:name, or give a base_url."
        ) from error


def _openai(config: ModelConfig) -> Embeddings:
    from langchain_openai import OpenAIEmbeddings
    from pydantic import SecretStr

    model, variable = config.model.removeprefix("openai:"), key_variable(config)
    key = os.environ.get(variable, "").strip() if variable else "none"
    if not key:
        raise InputError(f"The embedder {model} needs a key. Set {variable}.")
    return OpenAIEmbeddings(
        model=model,
        openai_api_base=config.base_url,
        openai_api_key=SecretStr(key),
        request_timeout=config.timeout or 60,
        max_retries=config.retries,
        # Otherwise it downloads a tokenizer and sends token ids, which few servers accept.
        check_embedding_ctx_length=False,
    )


def name_of(embeddings: Embeddings) -> str:
    """What a memory records of its embedder: the model's name, or failing that the class's."""

    def first(kind: type, *attributes: str) -> Any:
        values = (getattr(embeddings, attribute, None) for attribute in attributes)
        return next((value for value in values if value and isinstance(value, kind)), None)

    name = first(str, "model", "model_name", "model_id") or type(embeddings).__name__
    size = first(int, "dimensions", "size")
    return f"{name} ({size} dimensions)" if size else name


class Encoder:
    """Unit vectors from any embedder, with its faults as our errors and recent queries cached."""

    def __init__(self, embeddings: Embeddings) -> None:
        self.name = name_of(embeddings)
        self._embeddings = embeddings
        self.query = lru_cache(maxsize=1024)(lambda text: self._encode([text], query=True)[0])
        self.text = lru_cache(maxsize=256)(lambda text: self.texts([text])[0])

    def texts(self, texts: Sequence[str]) -> list[Vector]:
        return self._encode(texts, query=False) if texts else []

    def _encode(self, texts: Sequence[str], query: bool) -> list[Vector]:
        clean = [text.encode(errors="replace").decode() for text in texts]
        try:
            if query:
                rows = [self._embeddings.embed_query(clean[0])]
            else:
                rows = self._embeddings.embed_documents(clean)
            matrix = np.array(rows, dtype=np.float32)
        except MprError:
            raise
        except Exception as error:
            # Not the error's own text: servers echo keys in it.
            status = getattr(error, "status_code", None)
            cause = f"HTTP {status}" if status else type(error).__name__
            raise ModelError(
                f"The embedder {self.name} failed ({cause}). Check its server, model and key.",
                final=status in (401, 403, 404),
            ) from error
        if matrix.ndim != 2 or len(matrix) != len(texts) or not np.isfinite(matrix).all():
            raise ModelError(f"The embedder {self.name} gave no usable vectors.", final=True)
        return list(matrix / np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-12))
