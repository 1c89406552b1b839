"""Reading a model's reply: whether it is whole, and the action, JSON or tool call in its text."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

from mpr.syntax import Syntax, tool_action

if TYPE_CHECKING:
    from langchain_core.messages import AIMessage

CUT_SHORT = "the reply was cut short at its token limit"

# Providers keep adding ways to fail, so it is the ordinary endings that are listed.
# Joining a stream's chunks can repeat an ending, as in "stopstop".
_FINISHED = re.compile(
    r"(stop(ped|_?sequence|_token|_word)?|end(_?turn|_of_turn|_sequence)?|eo[st](_token)?"
    r"|(tool|function)[_-]?(calls?|use)|completed?|finish(ed)?|done|normal|success|ok"
    r"|(finish_reason_)?unspecified|unknown|none|null)*"
)
_AT_LIMIT = re.compile(r"length|max_?(output_)?tokens|context_window|(token|error)_limit")
_FILTERED = re.compile(
    r"filter|refus|safety|guardrail|prohibited|block|spii|recitation|toxic|sensitive|armor"
)
_ENDING_KEYS = ("finish_reason", "finishReason", "stop_reason", "stopReason", "done_reason")
_CALL_MARKUP = re.compile(
    r"<\|?(tool_calls?|function_calls?|python_tag)\|?>|<function=|<invoke name=|\[TOOL_CALLS\]"
)

# Templates match by backtracking, so only short lines are tried against them.
MAX_COMMAND_CHARS = 300
MAX_LINES = 400
MAX_JSON_STARTS = 50

_MARKS = r"[ \t>*_`#-]{0,12}"
_LABEL = rf"{_MARKS}(?:\d{{1,3}}[.)] {_MARKS})?(?:%s)(?: \d{{1,3}})?[*_ ]{{0,4}}:(?:\*\*|__)?"
_ACTION = re.compile("^" + _LABEL % "(?:next |final |my )?action", re.IGNORECASE | re.MULTILINE)
_INLINE_ACTION = re.compile(r"(?<=[.!?] )\*{0,2}Action:\*{0,2}")
_THOUGHT = re.compile("^" + _LABEL % "thought|think|reasoning", re.IGNORECASE | re.MULTILINE)
_OBSERVATION = re.compile("^" + _LABEL % "observation", re.IGNORECASE | re.MULTILINE)
_INPUT = re.compile("^" + _LABEL % "action input", re.IGNORECASE | re.MULTILINE)
_FENCE = re.compile(r"^[ \t]{0,8}```\w{0,20}[ \t]{0,8}$\n?", re.MULTILINE)
_TAG = re.compile(r"<(/?)action>", re.IGNORECASE)
_CALL = re.compile(r"`?([\w.-]{1,100})\s{0,20}\(?(?=\{)")
_OBJECT = re.compile(r'\{\s{0,200}["}]')
_ARTICLE = re.compile(r" (?:the|an?)(?= )", re.IGNORECASE)
_ARTICLE_OF_INSTANCE = re.compile(r" (?:the|an?)(?= \w+ \d)", re.IGNORECASE)
_BULLET = re.compile(r"^(?:[>\u2022] ?|[*-] |\d{1,3}[.)] )")
_PROSE = re.compile(r"[.,;!?] |\?$")
_PAIRS = ('""', "''", "**", "__", "[]", "\u201c\u201d", "\u2018\u2019")


@dataclass(frozen=True)
class ActionReading:
    action: str | None
    """In canonical wording. None: the reply holds no action."""
    thought: str


def incomplete(message: "AIMessage") -> str | None:
    """Why a reply is not whole, as a clause: it was filtered, cut short or failed. Else None."""
    metadata = message.response_metadata
    endings = [metadata.get(key) for key in _ENDING_KEYS]
    if metadata.get("status") in ("incomplete", "failed", "cancelled"):  # OpenAI's Responses API
        endings += [(metadata.get("incomplete_details") or {}).get("reason"), metadata["status"]]
    if metadata.get("is_blocked") or (metadata.get("prompt_feedback") or {}).get("block_reason"):
        endings.append("blocked")
    blocks = [block for block in message.content if isinstance(block, dict)]
    if message.additional_kwargs.get("refusal") or any(b.get("type") == "refusal" for b in blocks):
        endings.append("refusal")
    # Beside a finish_reason, vLLM's stop_reason is the token or the text that ended the reply.
    if metadata.get("finish_reason") == "stop":
        endings.remove(metadata.get("stop_reason"))
    named = (each.lower().rpartition(".")[2] for each in endings if isinstance(each, str))
    ending = next((each[:60] for each in named if not _FINISHED.fullmatch(each)), None)
    if ending is None:
        return None
    if _AT_LIMIT.search(ending):
        return CUT_SHORT
    if _FILTERED.search(ending):
        return f"the provider filtered the reply ({ending})"
    return f"the server gave up on its reply ({ending})"


def call_as_text(text: str, tool_names: Collection[str]) -> bool:
    """Whether a reply is a call of one of these tools, written out where it had to be made.

    Prose that only mentions a tool is not, even with its arguments in the middle of a sentence.
    """
    if not tool_names:
        return False
    text = _split_thinking(text)[1]
    name = rf"(?:functions\.)?(?:{'|'.join(map(re.escape, tool_names))})"
    label = r"name|tool|tool_name|function|function_name|action|recipient_name"
    named = rf"""["']?\b(?:{label})["']?\s{{0,9}}:\s{{0,9}}["']{name}["']"""
    arguments = r"""["']?\b(?:arguments|args|parameters|(?:action_|tool_)?input)["']?\s{0,9}:"""
    line = rf"^{_MARKS}(?:(?i:action|call|calling|tool(?: call)?)[*:` ]{{1,6}})?\[?"
    forms = (
        # An object that names the tool and nothing else, or has it as its key.
        rf"\{{\s{{0,40}}{named}\s{{0,40}}\}}",
        rf"""{line}\{{\s{{0,40}}["']{name}["']\s{{0,9}}:\s{{0,9}}\{{""",
        # A line that starts with `name(key=`, `name("`, `name {`, or is `name()` or `name(7)`.
        rf"""{line}{name}(?:\(\s{{0,40}}(?:\w+ ?[=:]|["'{{])|[: ]{{0,3}}\{{)""",
        rf"{line}{name}\([\w., -]{{0,200}}\)[\]`;. ]{{0,4}}$",
        rf"^{_MARKS}Action[*: ]{{1,6}}{name}\s{{1,9}}{_MARKS}Action Input",
        rf"<{name}[ />]",
    )
    return bool(
        _CALL_MARKUP.search(text)
        or (re.search(named, text) and re.search(arguments, text))
        or any(re.search(form, text, re.MULTILINE) for form in forms)
    )


def read_action(reply: str, syntax: Syntax, offered: Sequence[str] | None = None) -> ActionReading:
    """The first action that a reply states. `offered` settles spelling, never what was meant."""
    if offered and reply.strip() in offered:
        return ActionReading(syntax.parse(reply).text, "")
    thinking, text = _split_thinking(reply)
    text = _before_observation(text)
    thought, stated = _stated_action(text)
    if stated is not None:
        action = _labelled(stated, syntax, offered or ())
    elif syntax.templates or offered:
        thought, action = _first_command(text, syntax, offered or ())
    elif _THOUGHT.match(text):
        thought, action = text, None
    else:
        action = _free_form(text)
    return ActionReading(
        action, _FENCE.sub("", _THOUGHT.sub("", thought)).strip() or thinking.strip()
    )


def read_json(reply: str) -> dict[str, Any] | None:
    """The first whole JSON object outside the model's thinking."""
    return _first_object(_split_thinking(reply)[1])


def _split_thinking(reply: str) -> tuple[str, str]:
    """Some templates emit only the closing tag, and a reply that was cut off only the opening."""
    reply = reply.replace("\r\n", "\n").strip()
    thinking, closed, text = reply.partition("</think>")
    inside_json = "{" in thinking and "<think>" not in thinking[:7] and text[:1] not in "\n"
    if not closed or inside_json:
        thinking, text = "", reply
    text, _, unfinished = f"\n{text.strip()}".partition("\n<think>")
    return thinking.removeprefix("<think>") + unfinished, text.strip()


def _action_label(text: str) -> re.Match[str] | None:
    """The first label. One in the middle of a line counts unless it may be inside JSON."""
    labels = (_ACTION.search(text), _INLINE_ACTION.search(text.partition("{")[0]))
    return min(filter(None, labels), key=lambda label: label.start(), default=None)


def _before_observation(text: str) -> str:
    """Drop what a model imagines after its action. An observation that it echoes first stays."""
    action = _action_label(text)
    imagined = _OBSERVATION.search(text, action.end()) if action else None
    return text[: imagined.start()] if imagined else text


def _stated_action(text: str) -> tuple[str, str | None]:
    """The thought, and the text that a JSON field, a tag or a label marks as the action."""
    if found := _object_at(_FENCE.sub("", text).strip(), 0):
        fields = {key.lower(): value for key, value in found.items()}
        if isinstance(action := fields.get("action"), str):
            if isinstance(args := fields.get("action_input", fields.get("args")), dict):
                action = tool_action(action, args)
            return str(fields.get("thought") or ""), action
    before, *tagged = _TAG.split(text, maxsplit=2)
    if tagged and not tagged[0]:
        return before, tagged[1]
    if label := _action_label(text):
        rest = text[label.end() :]
        ends = [end.start() for each in (_ACTION, _THOUGHT) if (end := each.search(rest, 1))]
        return text[: label.start()], rest[: min(ends, default=None)]
    return "", None


def _labelled(stated: str, syntax: Syntax, offered: Sequence[str]) -> str | None:
    text = _FENCE.sub("", stated).strip()
    line = text.partition("\n")[0]
    if command := _command(line, syntax, offered):
        return command
    if not syntax.templates:
        return _free_form(text)
    return _tool_call(text) or _undecorated(line) or None


def _first_command(text: str, syntax: Syntax, offered: Sequence[str]) -> tuple[str, str | None]:
    lines = [line for line in text.split("\n") if line.strip()][:MAX_LINES]
    for number, line in enumerate(lines):
        if number and _OBSERVATION.match(line):
            break
        if not _THOUGHT.match(line) and (command := _command(line, syntax, offered)):
            return "\n".join(lines[:number]), command
    if call := _tool_call(_FENCE.sub("", text).strip()):
        return "", call
    # Without templates, nothing but its shortness tells an action that is not on offer from talk.
    if not syntax.templates and len(lines) == 1 and not _THOUGHT.match(text):
        return "", _free_form(text)
    return text, None


def _command(line: str, syntax: Syntax, offered: Sequence[str]) -> str | None:
    """The line as an offered or well-formed action, whatever its case, articles and markup."""
    line = line.strip()
    if line in offered:
        return syntax.parse(line).text
    if len(line) > MAX_COMMAND_CHARS:
        return None
    plain = _undecorated(line)
    on_offer = {action.lower(): action for action in offered}
    for spelling in (plain, _ARTICLE.sub("", plain)):
        for form in (spelling, syntax.parse(spelling).text):
            if form.lower() in on_offer:
                return syntax.parse(on_offer[form.lower()]).text
    # Only the article of a numbered thing is surely no part of its name.
    plain = _ARTICLE_OF_INSTANCE.sub("", plain)
    action = syntax.parse(plain)
    if not action.known or action.name not in syntax.templates or _PROSE.search(plain):
        return None
    # A verb in capitals shows that the capitals of its arguments are only style.
    styled = plain[:1].isupper() and action.text[:1].islower()
    return syntax.parse(plain.lower()).text if styled else action.text


def _undecorated(line: str) -> str:
    plain = " ".join(line.replace("`", "").replace("**", "").split())
    plain = _BULLET.sub("", plain).rstrip(".!,; ")
    return plain[1:-1].rstrip(".!,; ").strip() if plain[:1] + plain[-1:] in _PAIRS else plain


def _free_form(text: str) -> str | None:
    text = _FENCE.sub("", text).strip()
    if text.startswith("`") and text.endswith("`") and text.count("`") == 2:
        text = text[1:-1].strip()
    return _tool_call(text) or text or None


def _tool_call(text: str) -> str | None:
    """`name {JSON}`, or a name with ReAct's `Action Input:` below it."""
    text = _INPUT.sub("", text, count=1)
    call = _CALL.match(text)
    found = _object_at(text, call.end()) if call else None
    return tool_action(call[1], found) if call and found is not None else None


def _first_object(text: str) -> dict[str, Any] | None:
    """Outermost objects only: a part of a broken one must not pass for the whole."""
    broken_until = 0
    for start in islice(_OBJECT.finditer(text), MAX_JSON_STARTS):
        if start.start() < broken_until:
            continue
        if (found := _object_at(text, start.start())) is not None:
            return found
        broken_until = _closing_brace(text, start.start())
    return None


def _closing_brace(text: str, start: int) -> int:
    depth = 0
    for brace in re.compile("[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.end()
    return len(text)


def _object_at(text: str, start: int) -> dict[str, Any] | None:
    try:
        value, _ = json.JSONDecoder(strict=False).raw_decode(text, start)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
