"""How a model is named and set up. Light enough to import for `mpr --help`."""

import re
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    PlainSerializer,
    field_validator,
)

IN_PROCESS = ("local", "lexical")
MODEL_FREE = ("lexical", "random")
"""Actors that need no model: they only choose among the actions on offer."""

# The prefixes of LangChain's init_chat_model, which is slow to import. A test keeps them equal.
PROVIDERS = """
    anthropic anthropic_bedrock azure_ai azure_openai baseten bedrock bedrock_converse
    bedrock_mantle_anthropic bedrock_mantle_openai cohere deepseek fireworks
    google_anthropic_vertex google_genai google_vertexai groq huggingface ibm langsmith
    litellm meta mistralai nvidia ollama openai openrouter perplexity together upstage xai
"""


def provider_of(model: str) -> str:
    """`local`, `lexical`, a LangChain provider, or "" for a bare name such as `qwen3:32b`."""
    prefix, colon, _ = model.partition(":")
    return prefix if prefix in IN_PROCESS or (colon and prefix in PROVIDERS.split()) else ""


def is_model_free(model: object) -> bool:
    """Whether a model, in any form in which it may be given, names a model-free actor."""
    name = model.model if isinstance(model, ModelConfig) else model
    return isinstance(name, str) and name in MODEL_FREE


def public_url(url: str) -> str:
    """The URL without its user name and password."""
    return re.sub(r"(?<=//)[^/]*@", "", url, count=1)


def _check_name(name: str) -> str:
    name = name.strip()
    if not name or name.endswith(":") or "://" in name:
        raise ValueError("name a model, such as local or openai:gpt-4.1; a URL goes in base_url")
    return name.lower() if name.lower() in IN_PROCESS else name


def _check_url(url: str) -> str:
    url = url.strip().rstrip("/").removesuffix("/chat/completions")
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or re.search(r"[\s?#\x00-\x1f]", url):
        raise ValueError("write a URL such as http://localhost:8000/v1, with no query")
    return url


Name = Annotated[str, AfterValidator(_check_name)]
BaseUrl = Annotated[str, AfterValidator(_check_url), PlainSerializer(public_url)]


class ModelOptions(BaseModel):
    """Dumps and reprs leave out a password in the URL; a pickle keeps it."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True
    )

    base_url: BaseUrl | None = Field(None, repr=False)
    api_key_env: str | None = Field(None, description="The variable that holds the key.")
    temperature: float | None = Field(0, ge=0, description="None is never sent.")
    max_reply_tokens: int | None = Field(None, ge=1, description="Overrides each call's own.")
    timeout: float | None = Field(None, gt=0, description="Seconds for one attempt.")
    retries: int = Field(4, ge=0, le=100)
    extra_body: dict[str, JsonValue] = Field({}, repr=False)
    input_price: float | None = Field(None, ge=0, description="Per million tokens.")
    output_price: float | None = Field(None, ge=0, description="Per million tokens.")

    @field_validator("temperature", mode="before")
    @classmethod
    def _omitted(cls, value: Any) -> Any:
        # TOML has no null.
        return None if isinstance(value, str) and value.lower() == "none" else value

    @field_validator("api_key_env")
    @classmethod
    def _is_a_name(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", value):
            raise ValueError("give the variable's name in capitals, such as MY_KEY, not the key")
        return value


class ModelConfig(ModelOptions):
    """One model, and how to reach it."""

    model: Name


def key_variable(config: ModelConfig) -> str | None:
    """The variable that holds the key. A bare name gets none unless the user names one."""
    usual = "OPENAI_API_KEY" if provider_of(config.model) == "openai" else None
    return config.api_key_env or usual
