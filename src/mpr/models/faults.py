"""Sorting a failed call into what passes, what is final, and what to tell the user."""

import os
import re
import time
from collections.abc import Iterator
from email.utils import parsedate_to_datetime

from langchain_core import exceptions as typed

from mpr.errors import ContextOverflow, ModelError, MprError
from mpr.text import one_line

MAX_REPLY_CHARS = 200_000
MAX_RESPONSE_BYTES = 2 * 1024 * 1024
MAX_WAIT = 120.0

# LangChain's packages for OpenAI, Anthropic and Google raise these. The patterns below are for
# the other packages and for bare servers, and for what a 400 or a 429 may stand for.
_STATUSES = {
    typed.ModelInvalidRequestError: 400,
    typed.ModelAuthenticationError: 401,
    typed.ModelPermissionDeniedError: 403,
    typed.ModelNotFoundError: 404,
    typed.ModelRateLimitError: 429,
}
_OVERFLOW = re.compile(
    r"context[ _](length|size|window)|prompt is too long|input is too long|maximum model length"
    r"|input token count.{0,40}exceeds|exceeds? context limit",
    re.IGNORECASE,
)
_NO_CREDIT = re.compile(
    r"insufficient[_ ](quota|credits|balance)|credit balance is too low|credits are depleted",
    re.IGNORECASE,
)
_BAD_KEY = re.compile(r"API_KEY_INVALID|API key not valid|Could not resolve authentication")
_LIMIT = re.compile(
    r"max_?(completion|output|new)?_?tokens|in the (completion|output)|output tokens", re.IGNORECASE
)
_INNER_STATUS = re.compile(r"""\bcode['"]?: ?([45]\d\d)\b""")
_NO_TOOLS = re.compile(
    r"enable-auto-tool-choice|tools param requires|support (tool|function)"
    r"|(tools?|tool[ _](use|calling|choice)|function calling)\W+(is |are )?(not |un)supported"
    r"|(unsupported|unknown|unrecognized) (parameter|field|request argument supplied)\W+tools",
    re.IGNORECASE,
)
_SECRET_VARIABLE = re.compile(r"KEY|TOKEN|SECRET|PASSWORD", re.IGNORECASE)
_SECRET_SHAPE = re.compile(r"(?<=://)[^/\s]{1,500}(?=@)|(?<=Bearer )\S{8,}|\bsk-[\w*.-]{6,}")


class Passing(ModelError):
    """A fault that is worth another attempt, after `wait` seconds if the server named a time."""

    def __init__(self, message: str, final: bool = False, wait: float | None = None) -> None:
        super().__init__(message, final)
        self.wait = wait


class NoToolCalling(ModelError):
    """The model or its server takes no tools. Describe them in the prompt instead."""

    def __init__(self, who: str, said: str = "") -> None:
        super().__init__(
            f"{who} has no tool calling. Use a model that has, such as "
            f"local:HuggingFaceTB/SmolLM3-3B, or switch it on in the server. {said}".strip(),
            True,
        )


def too_large() -> ModelError:
    return ModelError(
        f"The reply is over the limit of {MAX_REPLY_CHARS:,} characters "
        f"({MAX_RESPONSE_BYTES:,} bytes as sent). Set max_reply_tokens in mpr.toml."
    )


def redact(text: str, secrets: list[str]) -> str:
    """Servers echo keys in their errors, and other providers' clients read keys of their own."""
    known = secrets + [
        value.strip()
        for name, value in os.environ.items()
        if _SECRET_VARIABLE.search(name) and len(value.strip()) >= 8
    ]
    for secret in sorted(filter(None, known), key=len, reverse=True):
        text = text.replace(secret, "***")
    return _SECRET_SHAPE.sub("***", text)


def quote(error: BaseException, secrets: list[str]) -> str:
    body = getattr(error, "body", None)
    said = body if isinstance(body, str) and "validation" in str(error) else str(error)
    return one_line(redact(said, secrets), 300) or type(error).__name__


def status_of(error: BaseException) -> int | None:
    """The failure's HTTP status, which may be on its cause, or in the body of a 200."""
    for kind, known in _STATUSES.items():
        if isinstance(error, kind):
            return known
    for holder in (error, getattr(error, "response", None), error.__cause__):
        for name in ("status_code", "code"):
            status = getattr(holder, name, None)
            if isinstance(status, int) and 400 <= status < 600:
                return status
    inner = _INNER_STATUS.search(_text_of(error))
    return int(inner[1]) if inner else None


def classify(error: Exception, who: str, secrets: list[str], answered: bool) -> MprError:
    """`answered`: this model has replied before, so its address and settings are right."""
    causes = list(_causes(error))
    if ours := next((cause for cause in causes if isinstance(cause, MprError)), None):
        return ours
    kinds = " ".join(type(cause).__name__ for cause in causes)
    said = quote(error, secrets)
    status, text = status_of(error), _text_of(error)
    if status == 402 or _NO_CREDIT.search(text):
        return ModelError(f"The account for {who} is out of credit. Add some. ({said})", True)
    too_long = isinstance(error, typed.ContextOverflowError) or status == 413
    if too_long or (status != 429 and _OVERFLOW.search(text)):
        return ContextOverflow(f"The prompt is longer than the context of {who}. ({said})")
    if status in (401, 403) or _BAD_KEY.search(text):
        fix = "Check the key: api_key_env in mpr.toml names the variable that holds it."
        return ModelError(
            f"{who} refused the key ({status or 'none is set'}). {fix} ({said})", True
        )
    if status in (404, 405):
        fix = "Check the model's name, and the base URL, which usually ends in /v1."
        return ModelError(f"{who} was not found ({status}). {fix} ({said})", True)
    if status is not None and (status in (408, 409, 429) or status >= 500):
        fix = "Use fewer --workers." if status == 429 else "Check the server's log."
        return Passing(f"{who} answered {status}. {fix} ({said})", wait=_retry_after(error))
    if status is not None or "unexpected keyword argument" in said:
        fix = "Check its settings in mpr.toml."
        return ModelError(f"{who} refused the request. {fix} ({said})", not answered)
    # ModelConnectionError also stands for a connection that broke, so only the cause can tell.
    if re.search("ConnectError|ConnectTimeout|ConnectionRefused", kinds):
        reason = one_line(redact(str(causes[-1]), secrets), 200)
        message = f"Cannot reach {who}. Start the server, or correct --base-url. ({reason})"
        return Passing(message, True) if answered else ModelError(message, True)
    if isinstance(error, typed.ModelTimeoutError) or "Timeout" in kinds:
        return Passing(f"{who} did not answer in time. Raise timeout in mpr.toml if it is slow.")
    return Passing(f"The answer of {who} was broken or cut off. Check the server. ({said})")


def refuses_limit(error: Exception) -> bool:
    """The reply limit is more than the model writes, or than its context has left."""
    text = _text_of(error)
    return status_of(error) in (400, 422) and bool(_LIMIT.search(text))


def refuses_tools(error: Exception) -> bool:
    if isinstance(error, NotImplementedError):
        return True
    return status_of(error) in (400, 404, 422, 500) and bool(_NO_TOOLS.search(_text_of(error)))


def _text_of(error: BaseException) -> str:
    """Some SDKs leave part of what the server said in `body`."""
    return f"{error} {getattr(error, 'body', None) or ''}"


def _causes(error: BaseException) -> Iterator[BaseException]:
    for _ in range(10):
        yield error
        cause = error.__cause__ or error.__context__
        if cause is None:
            return
        error = cause


def _retry_after(error: Exception) -> float | None:
    """The header holds seconds or a date. Gemini names the time in the body."""
    holders = (getattr(cause, "response", cause) for cause in _causes(error))
    values = [(getattr(each, "headers", None) or {}).get("retry-after") for each in holders]
    values += re.findall(r"retryDelay\W+([\d.]+)s", str(error))
    value = next(filter(None, values), "")
    try:
        is_number = re.fullmatch(r"[\d.]+", value)
        wait = float(value) if is_number else parsedate_to_datetime(value).timestamp() - time.time()
    except ValueError:
        return None
    return min(max(wait, 0), MAX_WAIT)
