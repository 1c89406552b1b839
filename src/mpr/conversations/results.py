"""How a call ended: whether it failed, and the value that its tool returned."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import BaseModel

from mpr.conversations.model import FailureTest, ToolCall
from mpr.conversations.values import parse_python, plain_result, whole
from mpr.records import Json

MAX_PYTHON_TEXT = 2_000_000
"""Characters. A longer result is read only if it is JSON."""


def settle(call: ToolCall, returned: Any, failed: FailureTest | None = None) -> None:
    """Set `status`, `result` and `cut` from what the call's tool returned or raised: a text, any
    Python value, an exception, a tool's message or an MCP result.

    `failed` replaces `reports_failure`. An exception or a mark of error is a failure either way.
    """
    answer = _unwrapped(returned)
    text, value, readable = _read(answer.value)
    if failed is not None:
        written = answer.value if type(answer.value) is str else text
        failure = failed(call["name"], answer.shown or written)
    else:
        failure = reports_failure(value, call["args"])
        if answer.shown and not failure:
            failure = reports_failure(result_value(answer.shown), call["args"])
    call["status"] = "failed" if answer.error or failure else "ok"
    call["result"] = text
    if readable:
        call.pop("cut", None)
    else:
        call["cut"] = True


def result_value(text: str) -> Any:
    """A call's `result` as data if it is JSON or Python's text for a value, else as it is."""
    with suppress(ValueError):
        return _json(text)
    with suppress(ValueError):
        return _python(text)
    return text


# The value in its envelopes


class _Answer(NamedTuple):
    value: Any
    error: bool = False
    shown: str = ""
    """The text that the model got, where that is not the value's."""


_MCP_FIELDS = {
    *("content", "structuredContent", "structured_content", "isError", "is_error"),
    *("_meta", "meta", "data", "resultType", "result_type"),
}
_TEXT_KINDS = ("text", "input_text", "output_text")
_MEDIA_KINDS = (
    *("image", "image_url", "input_image", "audio", "video", "file", "input_file", "document"),
    "resource_link",
)
_MEDIA_FIELDS = {
    *("data", "base64", "url", "uri", "source", "image_url"),
    *("file", "file_id", "file_data", "file_url"),
}
_BLOCK_FIELDS = {
    *("type", "id", "index", "annotations", "_meta", "meta", "extras", "cache_control"),
    *("citations", "mimeType", "mime_type", "source_type", "detail", "filename"),
}
_MEDIA = object()
_FENCED = re.compile(r"\s*+```(?:json)?\n(.*)\n```\s*", re.DOTALL)


def fields_of(thing: Any) -> Mapping[Any, Any]:
    """Of a dict or of an SDK's object, one level deep. Anything else has none."""
    if thing is None:
        return {}
    if type(thing) is dict or isinstance(thing, Mapping):
        return thing
    if isinstance(thing, BaseModel):
        return vars(thing) | (thing.model_extra or {})
    return getattr(thing, "__dict__", {})


def _unwrapped(returned: Any) -> _Answer:
    if isinstance(returned, BaseException):
        return _Answer(f"Error: {returned!r}", error=True)
    if isinstance(returned, str):
        return _from_json_text(returned)
    found = fields_of(returned)
    if "tool_call_id" in found and "content" in found:
        structured = fields_of(found.get("artifact")).get("structured_content")
        return _with_structure(found["content"], structured, found.get("status") == "error")
    if _is_mcp_result(found):
        structured = found.get("structuredContent", found.get("structured_content"))
        error = True in (found.get("isError"), found.get("is_error"))
        return _with_structure(found["content"], structured, error)
    parts = _parts(returned)
    if parts is None:
        return _Answer(returned)
    if len(parts) <= 1:
        return _unwrapped(parts[0] if parts else "")
    # A server sends a list as a block for each item. Joined, 12 and 34 would read as 1234.
    values = [result_value(part) if isinstance(part, str) else part for part in parts]
    texts = [part for part in parts if isinstance(part, str)]
    if values == texts or any(isinstance(v, str) and _DATA.match(v) for v in values):
        return _Answer(_Blocks(texts))
    return _Answer(values, shown="\n".join(texts))


class _Blocks(list[str]):
    """Text blocks that do not make a list of values."""


def _from_json_text(text: str) -> _Answer:
    """Hosts often hand an MCP result, or its blocks, to the model as JSON. Tools may put their
    JSON in a fence, or encode it twice."""
    with suppress(ValueError):
        fenced = _FENCED.fullmatch(text)
        inner = fenced[1] if fenced else _json(text) if text.startswith(('"{', '"[')) else None
        if isinstance(inner, str) and isinstance(_json(inner), dict | list):
            text = inner
    if '"content"' in text[:200] or '"type"' in text[:200]:
        with suppress(ValueError):
            value = _json(text)
            if _is_mcp_result(fields_of(value)) or _parts(value) is not None:
                return _unwrapped(value)
    return _Answer(text)


def _is_mcp_result(found: Mapping[Any, Any]) -> bool:
    content = found.get("content")
    if not isinstance(content, list) or not found.keys() <= _MCP_FIELDS:
        return False
    return _parts(content) is not None if content else len(found) > 1


def _with_structure(content: Any, structured: Any, error: bool) -> _Answer:
    said = _unwrapped(content)
    if structured is None:
        return said._replace(error=error or said.error)
    text, value, _ = _read(said.value)
    # MCP's structured content must be an object, so servers put any other value under `result`.
    if fields_of(structured).keys() == {"result"} and value != structured:
        structured = fields_of(structured)["result"]
    return _Answer(structured, error or said.error, said.shown or text)


def _parts(content: Any) -> list[Any] | None:
    """What its blocks hold, without images and files. None unless it is a list of blocks: a list
    of rows is data, even if they have a `type`."""
    if not isinstance(content, list) or all(isinstance(each, str) for each in content):
        return None
    parts = []
    for block in content:
        if (part := block if isinstance(block, str) else _part(fields_of(block))) is None:
            return None
        parts.append(part)
    return [part for part in parts if part is not _MEDIA]


def _part(block: Mapping[Any, Any]) -> Any:
    kind = block.get("type")
    own = {name for name, value in block.items() if value is not None} - _BLOCK_FIELDS
    if kind in _TEXT_KINDS and own == {"text"} and isinstance(block["text"], str):
        return block["text"]
    if kind == "json" and own == {"json"}:
        return block["json"]
    if kind == "resource" and own == {"resource"}:
        return fields_of(block["resource"]).get("text", _MEDIA)
    if kind in _MEDIA_KINDS and own and (own <= _MEDIA_FIELDS or kind == "resource_link"):
        return _MEDIA
    return None


# The value as text


_DATA = re.compile(
    r"""\s*+(?:
        \[{3} | [\[(\s]*+(?:\{\s*(?:["']|-?\d+:)|[\w.<>]+\(\w+=|<[\w.<>]+\ object\ at\ 0x)
        | \[\s*(?:["']|-?[\d.]+,|[\w.]+\([\d'])
        | (?:\w++=\S++\ ){0,20}\w+=(?:['\[{<]|[\w.]+\()
    )""",
    re.VERBOSE,
)
"""How data begins. A text that begins so and cannot be read may have held any record."""
_PYTHON = re.compile(r"[\[{(]|\w+=|[\w.<>]+\((?:\w+=|[\[{<])")
_JSON = re.compile(r'\s*(?:[\[{"\d-]|true|false|null)')
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder(
    parse_constant=lambda name: None,
    parse_int=lambda digits: int(digits) if len(digits) < 400 else float(digits),
)


def _read(returned: Any) -> tuple[str, Any, bool]:
    """Its text, its value, and whether all of it could be read."""
    if isinstance(returned, _Blocks):
        text = whole("\n".join(returned))
        return text, text, not any(map(_DATA.match, returned))
    if type(returned) is not str:
        try:
            value = plain_result(returned)
        except ValueError:
            return f"<{type(returned).__name__}>", None, False
        if not isinstance(value, str):
            return json.dumps(value, ensure_ascii=False), value, True
        returned = value
    text = whole(returned)
    with suppress(ValueError):
        return text, _json(text), True
    with suppress(ValueError):
        value = _python(text)
        return json.dumps(value, ensure_ascii=False), value, True
    return text, text, not _DATA.match(text)


def _json(text: str) -> Any:
    """One value, or several objects in a row, as JSON Lines are."""
    if not _JSON.match(text):
        raise ValueError("It is not JSON.")
    values, at = [], 0
    while (gap := _SPACE.match(text, at)) and gap.end() < len(text):
        try:
            value, at = _DECODER.raw_decode(text, gap.end())
        except RecursionError:
            raise ValueError("It is nested too deeply.") from None
        values.append(value)
        if len(values) > 1 and not isinstance(value, dict):
            break
    if len(values) == 1:
        return values[0]
    if not values or not all(isinstance(value, dict) for value in values):
        raise ValueError("It is not JSON.")
    return values


def _python(text: str) -> Any:
    # `(5)` is a remark, and `(5,)` a tuple.
    if len(text) > MAX_PYTHON_TEXT or not _PYTHON.match(text) or re.fullmatch(r"\([^,]*\)", text):
        raise ValueError("It is not Python's text for a value.")
    return parse_python(text)


# Failure


_FAILURE = re.compile(
    r"""[\s\[<*#(❌⚠️🚫]*(?:
        (?:(?:tool|mcp|api|http|internal|server|unexpected|unknown|validation|fatal)[\ _]){0,2}
            (?:use_)?error(?:_?code)?\b
            (?!-\w|\ (?:logs?|rates?|counts?|reports?|budgets?|codes|messages
                |handling|summary|tickets?|level|tracking|monitoring|page)\b)
        | (?!no\ |last|latest|previous|standard|mean|max)[a-z]+\ error\s*:
        | (?:errors|err|exception|fatal|failed|failure|fail|denied|forbidden|unauthori[sz]ed
            |not\ authenticated)
            \s*(?:[:!\]]|\.?$|-\ )
        | (?-i:[\w.]*[a-zA-Z](?:Error|Exception))\s*(?:[:(]|$)
        | traceback\ \(most\ recent\ call\ last\)
        | an?\ (?:\w+\ )?(?:error|exception)\ (?:has\ )?(?:occurred|was\ raised)
        | (?:failed|unable)\ to\ | could(?:\ not|n't)\ (?!find\ any)
        | (?!no\ |none\ |nothing\ )(?:[a-z_]+\ ){1,3}failed(?:\s*[:!]|\.(?:\ |$)|$|\ with\ )
        | (?:permission|access)\ denied | invalid\ [a-z].{0,120}$
        | (?:http(?:/[\d.]+)?\ [45]\d\d\b|[45]\d\d:?\ (?:client\ error|server\ error|bad\ request
            |unauthorized|forbidden|not\ found|too\ many|internal\ server|service\ unavailable))
        | response\ \[[45]\d\d
        | \d+\ validation\ errors?\b
    )""",
    re.VERBOSE | re.IGNORECASE,
)
_NO_ERROR = re.compile(r"\W*(?:\w+\W{1,3})?(?:none|null|nil|false|ok|0|n/a|no errors?)\W*", re.I)
_LOG = re.compile(
    r"^\W{0,2}(?:(?:INFO|DEBUG)\b|(?:ERROR\W{1,3})?\d{4}-\d\d-\d\d[T ]\d\d:)", re.MULTILINE
)
_SUCCESS_FIELDS = ("success", "ok", "succeeded", "successful", "issuccess")
_ERROR_FIELDS = (
    *("error", "err", "errormessage", "errormsg", "errmsg", "errorcode", "errcode"),
    *("exception", "traceback"),
)
_WRAPPERS = ("result", "output", "response", "message", "detail")
_STATUS_FIELDS = ("status", "result", "outcome", "type")
_FAILED = ("error", "failed", "failure", "fail", "denied", "unauthorized", "forbidden", "notfound")
_OUTCOME = re.compile("succe|ok|err|exception|traceback|status|result|outcome|type|fail|code")
"""Most results have no field with any of these in its name, and need no closer look."""
_ENVELOPE = re.compile(
    r"err\w*|exception|traceback|stack\w*|(?:is|has)error|failed|status\w*|result|outcome|type"
    r"|message|msg|reason|details?|description|hint|suggestion|code|\w*(?:attempt|retry|tries)\w*"
    r"|(?:request|trace|correlation)id|timestamp|path|url|method|headers|body|jsonrpc|tool\w*"
    r"|(?:exit|return)code|stdout|stderr|output|command"
)
"""The fields that tell about the call. Any other belongs to a thing that the call returned."""


def reports_failure(value: Any, args: Json) -> bool:
    """Whether a result plainly says that its call failed. One that tells of some other failure, as
    a ticket, a log or a declined payment's record does, is the result of a call that worked."""
    for _ in range(3):
        if isinstance(value, list) and len(value) == 1:
            # A tool that must return a list puts its error into one. A line of a log is no error.
            return isinstance(value[0], dict) and _object_fails(value[0], args)
        if not isinstance(value, dict) or len(value) > 1:
            break
        if _object_fails(value, args):
            return True
        value = next((value[name] for name in _WRAPPERS if name in value), 0)
    if isinstance(value, dict):
        return _object_fails(value, args)
    if not isinstance(value, str):
        return False
    if value.rstrip().endswith("\n\nFix the errors and try again."):  # Pydantic AI's retry.
        return True
    first = value[:300].strip().partition("\n")[0].rstrip()
    return bool(_FAILURE.match(first) and not _NO_ERROR.fullmatch(first) and not _is_log(value))


def _is_log(text: str) -> bool:
    return "\n" in text.strip() and bool(_LOG.search(text[:5000]))


def _object_fails(value: Json, args: Json) -> bool:
    if not _OUTCOME.search(" ".join(value).lower()):
        return False
    found = {_word(name): item for name, item in value.items()}
    for name in _SUCCESS_FIELDS:
        if isinstance(flag := found.get(name), bool | str) and _word(str(flag)) in (
            "true",
            "false",
        ):
            return _word(str(flag)) == "false"
    if found.get("iserror") is True:
        return True
    errors = [name for name in _ERROR_FIELDS if _tells_of_error(found.get(name))]
    status = next((name for name in _STATUS_FIELDS if _word(found.get(name)) in _FAILED), None)
    if not (errors or status or _has_other_sign(found)):
        return False
    own = [item for name, item in found.items() if _filled(item) and not _ENVELOPE.fullmatch(name)]
    if not own:
        return True
    # Tools put the outcome first, and often repeat their arguments beside it.
    first = next(iter(found))
    given = [str(each) for each in args.values()]
    news = [item for item in own if str(item) not in given]
    explained = bool(errors or found.get("message") or found.get("reason"))
    is_record = bool(news) and len(own) > 1
    if first in errors:
        return not (is_record and "id" in found)
    if status and _word(found[status]) == "error":
        return not is_record if explained else first == status and not is_record
    if status:
        return first == status and explained and not news
    return bool(errors) and not is_record and not isinstance(found.get("state"), str)


def _has_other_sign(found: Json) -> bool:
    """Signs that a record may bear too, so they count only where there is none."""
    codes = [found.get(name) for name in ("status", "code") if len(found) > 1]
    codes.append(found.get("statuscode"))
    return (
        any(found.get(name) is True for name in ("failed", "haserror"))
        or any(found.get(name) == 0 for name in ("success", "ok"))
        or (isinstance(found.get("errors"), list | dict | str) and _tells_of_error(found["errors"]))
        or any(type(code) is int and 400 <= code < 600 for code in codes)
        or any(type(found.get(name)) is int and found[name] for name in ("exitcode", "returncode"))
    )


def _tells_of_error(value: Any) -> bool:
    if isinstance(value, str):
        return bool(value.strip()) and not _NO_ERROR.fullmatch(value[:100])
    # A fraction is a measurement.
    return _filled(value) and not isinstance(value, float)


def _filled(value: Any) -> bool:
    return any(value.values()) if isinstance(value, dict) else bool(value)


def _word(name: Any) -> str:
    if not isinstance(name, str):
        return ""
    return name[:40].lower().replace("_", "").replace("-", "").replace(" ", "")
