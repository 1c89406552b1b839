"""Sorting a failed call into what passes, what is final, and what to tell the user."""

import os
import re
import time
from collections.abc import Iterator
from email.utils import parsedate_to_datetime

from mpr.errors import ContextOverflow, ModelError
from mpr.records import Json
from mpr.text import one_line

MAX_REPLY_CHARS = 200_000
MAX_RESPONSE_BYTES = 2 * 1024 * 1024
MAX_WAIT = 120.0

_OVERFLOW = re.compile(
    r"context[ _](length|size|window)|prompt is too long|input is too long|maximum model length"
    r"|input token count.{0,40}exceeds",
    re.IGNORECASE,
)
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


def check_finished(metadata: Json) -> None:
    """Some servers report a failed generation inside a 200, beside the text written so far."""
    if metadata.get("finish_reason") == "error":
        raise Passing("The server reported that the generation failed. Check its log.")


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
    return one_line(redact(str(error), secrets), 300) or type(error).__name__


def status_of(error: BaseException) -> int | None:
    for holder in (error, getattr(error, "response", None)):
        status = getattr(holder, "status_code", None)
        if isinstance(status, int):
            return status
    return None


def classify(error: Exception, who: str, secrets: list[str], answered: bool) -> ModelError:
    """`answered`: this model has replied before, so its address and settings are right."""
    causes = list(_causes(error))
    if ours := next((cause for cause in causes if isinstance(cause, ModelError)), None):
        return ours
    kinds = " ".join(type(cause).__name__ for cause in causes)
    said = quote(error, secrets)
    status = status_of(error)
    if status == 402 or "insufficient_quota" in str(error):
        return ModelError(f"The account for {who} is out of credit. Add some. ({said})", True)
    if status != 429 and ("ContextOverflow" in kinds or status == 413 or _OVERFLOW.search(said)):
        return ContextOverflow(f"The prompt is longer than the context of {who}. ({said})")
    if status in (401, 403):
        fix = "Check the key: api_key_env in mpr.toml names the variable that holds it."
        return ModelError(f"{who} refused the key ({status}). {fix} ({said})", True)
    if status in (404, 405):
        fix = "Check the model's name, and the base URL, which usually ends in /v1."
        return ModelError(f"{who} was not found ({status}). {fix} ({said})", True)
    if status is not None and (status in (408, 409, 429) or status >= 500):
        fix = "Use fewer --workers." if status == 429 else "Check the server's log."
        return Passing(f"{who} answered {status}. {fix} ({said})", wait=_retry_after(error))
    if status is not None and status >= 400:
        fix = "Check its settings in mpr.toml."
        return ModelError(f"{who} refused the request. {fix} ({said})", not answered)
    if re.search("ConnectError|ConnectTimeout|ConnectionRefused", kinds):
        reason = one_line(redact(str(causes[-1]), secrets), 200)
        message = f"Cannot reach {who}. Start the server, or correct --base-url. ({reason})"
        return Passing(message, True) if answered else ModelError(message, True)
    if "Timeout" in kinds:
        return Passing(f"{who} did not answer in time. Raise timeout in mpr.toml if it is slow.")
    return Passing(f"The answer of {who} was broken or cut off. Check the server. ({said})")


def refuses_tools(error: Exception) -> bool:
    if isinstance(error, NotImplementedError):
        return True
    return status_of(error) in (400, 404, 422, 500) and bool(_NO_TOOLS.search(str(error)))


def _causes(error: BaseException) -> Iterator[BaseException]:
    for _ in range(10):
        yield error
        cause = error.__cause__ or error.__context__
        if cause is None:
            return
        error = cause


def _retry_after(error: Exception) -> float | None:
    """The header holds seconds or a date."""
    value = getattr(getattr(error, "response", None), "headers", {}).get("retry-after", "")
    try:
        is_number = re.fullmatch(r"[\d.]+", value)
        wait = float(value) if is_number else parsedate_to_datetime(value).timestamp() - time.time()
    except ValueError:
        return None
    return min(max(wait, 0), MAX_WAIT)
