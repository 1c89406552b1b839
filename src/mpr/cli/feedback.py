"""`mpr feedback`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mpr.cli import options as o
from mpr.cli.output import note, print_json, say
from mpr.cli.rule_options import By
from mpr.cli.view import Kept
from mpr.errors import InputError
from mpr.text import one_line

if TYPE_CHECKING:
    from mpr.records import Decision


def feedback(
    id: Annotated[str, Argument(help="A turn's `mpr_run_id`, or a conversation's id in --log.")],
    memory: o.Memory = None,
    passed: Annotated[bool, Option("--passed", help="It went well.")] = False,
    failed: Annotated[bool, Option("--failed", help="It went wrong.")] = False,
    comment: Annotated[str, Option(help="What went wrong.")] = "",
    thread: Annotated[
        bool, Option("--thread", help="Judge all turns up to that one. ID may be a thread's.")
    ] = False,
    log: Annotated[Path | None, Option(help="The log that holds it, which is not changed.")] = None,
    model: Annotated[str | None, Option(help="The model that learns from a failed turn.")] = None,
    base_url: o.BaseUrl = None,
    namespace: o.Namespace = None,
    conversations: Kept = None,
    by: By = None,
    json: o.Json = False,
) -> None:
    """Say whether a conversation passed or failed, and learn from it if a model is named."""
    from mpr.config import load_config
    from mpr.debugger.conversations import judging
    from mpr.debugger.opening import open_conversations

    if passed == failed:
        raise InputError("Give one verdict: --passed or --failed.")
    flags = {"memory": memory, "namespace": namespace, "model": model, "base_url": base_url}
    config = load_config(flags)
    if config.memory is None:
        raise InputError(judging.NO_MEMORY)
    decisions: list[Decision] = []
    if log is None:
        where = (conversations, config.namespace or "default", id)
        decisions = judging.judge_turn(config, *where, passed, comment, thread, by)
        after = "" if judging.teacher(config) else "No model is named, so no rule was written."
    elif model:
        raise InputError("--model learns from recorded turns. For a log, run `mpr learn` after.")
    else:
        view = open_conversations(log, flags, conversations, by).load()
        chat = view.chat(view.find(id))
        view.judge(chat, passed, comment, None)
        id, after = chat.row.id, "The next `mpr learn` on this log and memory will use that."
    if json:
        print_json({"id": id, "passed": passed, "comment": comment, "decisions": decisions})
        return
    say(f"Marked {one_line(id)} as {'passed' if passed else 'failed'}.")
    for each in decisions:
        say(one_line(f"{each['verdict']} {each['rule'] or ''}: {each['text']} ({each['reason']})"))
    if failed and after:
        note(after)
