"""A person's verdict on a conversation, for the app and for `mpr feedback`."""

import sys
from pathlib import Path

from mpr.config import Config, ModelConfig
from mpr.conversations.feedback import Feedback, Given
from mpr.conversations.model import Conversation
from mpr.errors import InputError
from mpr.models.lexical import CHOOSERS
from mpr.records import Decision
from mpr.text import one_line

NO_MEMORY = "A verdict is kept with a memory. Name one with --memory."


def teacher(config: Config) -> ModelConfig | None:
    """The model that learns from a failure, if the settings name one."""
    model = config.role("distiller") or config.role("reflector")
    return None if model is None or model.model in CHOOSERS else model


def judge_turn(
    config: Config,
    root: Path | None,
    namespace: str,
    id_: str,
    passed: bool,
    comment: str,
    thread: bool,
    by: str | None,
) -> list[Decision]:
    """`root` is the folder of recorded turns, if it is not the one beside the memory."""
    from mpr.live.options import Options
    from mpr.live.supervisor import Supervisor
    from mpr.memory.recall.embedding import open_embeddings

    if config.memory is None:
        raise InputError(NO_MEMORY)
    signed, model = _signed(by), None if passed else teacher(config)
    options = Options(
        namespace=namespace,
        embeddings=open_embeddings(config.embedder) if model else None,
        conversations=root,
        # How long turns are kept is the application's choice, which is not known here.
        retention_days=sys.maxsize,
    )
    supervisor = Supervisor(model, config.memory, options)
    store = supervisor.conversations
    try:
        path = (thread and store.latest_of(namespace, id_)) or store.find(namespace, id_)
    except InputError:
        raise InputError(
            f"{store.root} has no turn `{one_line(id_, 80)}` in the namespace {namespace!r}. Give "
            "a whole id from `mpr show`, and --namespace, --thread or --log FILE if one applies."
        ) from None
    decisions = supervisor.feedback(path.name, passed, comment, namespace, thread)
    store.add_to_index(path, signed)
    return decisions


def judge_logged(
    feedback: Feedback | None,
    conversation: Conversation,
    passed: bool,
    comment: str,
    by: str | None,
) -> None:
    if feedback is None:
        raise InputError(f"{NO_MEMORY} For a server, also name a folder with --conversations.")
    feedback.add(conversation, Given(passed, comment, **_signed(by)))


def _signed(by: str | None) -> dict[str, str]:
    from mpr.memory.store.memory import who
    from mpr.memory.store.snapshot import now

    return {"by": who(by), "at": now("seconds")}
