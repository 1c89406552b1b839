"""`mpr feedback`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mpr.cli import options as o
from mpr.cli.output import note, print_json, say
from mpr.cli.rule_options import By
from mpr.errors import InputError
from mpr.text import one_line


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
    conversations: o.Conversations = None,
    by: By = None,
    json: o.Json = False,
) -> None:
    """Mark a conversation passed or failed. With a model, learn from it."""
    from mpr.config import load_config
    from mpr.debugger.sources import NO_MEMORY, RecordedView, open_conversations

    if passed == failed:
        raise InputError("Give one verdict: --passed or --failed.")
    flags = {"memory": memory, "namespace": namespace, "conversations": conversations}
    flags |= {"model": model, "base_url": base_url}
    if load_config(flags).memory is None:
        raise InputError(NO_MEMORY)
    source = open_conversations(log, flags, by)
    if isinstance(source, RecordedView):
        decisions = source.feedback(source.namespace, id, passed, comment, thread)
        after = "" if source.teacher() else "No model is named, so no rule was written."
    elif model:
        raise InputError("--model learns from recorded turns. For a log, use `mpr learn` after.")
    else:
        chat = source.open(id)
        decisions = source.judge(chat, passed, comment)
        id, after = chat.id, "The next `mpr learn` on this log and memory will use that."
    if json:
        print_json({"id": id, "passed": passed, "comment": comment, "decisions": decisions})
        return
    say(f"Marked {one_line(id)} as {'passed' if passed else 'failed'}.")
    for each in decisions:
        say(one_line(f"{each['verdict']} {each['rule'] or ''}: {each['text']} ({each['reason']})"))
    if failed and after:
        note(after)
