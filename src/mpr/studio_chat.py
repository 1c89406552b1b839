"""What Studio's `chat` works with under one profile."""

from pathlib import Path
from typing import Any

from mpr.chat_agent import create_agent
from mpr.config import Config
from mpr.environments.loading import imported
from mpr.errors import InputError
from mpr.models.spec import MODEL_FREE
from mpr.nodes.chat.context import ChatContext
from mpr.spec import MemorySpec
from mpr.studio_shop import PROMPT, Shop

HOME = Path(".mpr")
DEFAULT_MEMORY = str(HOME / "memory")
NO_MODEL = (
    "`chat` needs a model that calls tools, and none is named. Put a line such as "
    'model = "openai:gpt-4.1-mini" in mpr.toml, with its key in .env, and restart the server. '
    'model = "local:HuggingFaceTB/SmolLM3-3B" needs no key.'
)


def open_chat_profile(config: Config) -> ChatContext:
    model = config.role("actor")
    if model is None or model.model in MODEL_FREE:
        raise InputError(NO_MODEL)
    tools: Any
    evaluator: Any = None
    if config.chat_tools:
        tools, prompt, namespace = imported(config.chat_tools), None, "chat"
        if not isinstance(tools, list | tuple):
            raise InputError(f"chat_tools: {config.chat_tools} must be a list of tools.")
    else:
        shop = Shop(HOME / "shop.db")
        tools, prompt, namespace, evaluator = shop.tools, PROMPT, "shop", shop.audit
    if config.chat_evaluator:
        evaluator = imported(config.chat_evaluator)
    # A namespace of its own, so that rules for games and for tools do not mix.
    memory = MemorySpec(
        config.memory or DEFAULT_MEMORY, config.namespace or namespace, config.embedder
    )
    return create_agent(
        model,
        tools,
        memory=memory.open(),
        system_prompt=config.chat_prompt or prompt,
        evaluator=evaluator,
        rule_model=config.role("distiller") or config.role("reflector"),
        review=True,
        conversations=HOME / "conversations" if "://" in memory.location else None,
    ).chat_context
