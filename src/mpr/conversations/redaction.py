"""What a conversation loses before it is stored or shown to a learning model: its secrets, and
whatever the user's `redact` hook takes out."""

import base64
import hmac
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import re2

from mpr.conversations.model import Conversation, Event, ToolCall
from mpr.conversations.values import parse, whole
from mpr.errors import InputError

MAX_TEXT = 20_000
MAX_KEPT = 1_000_000
"""Characters that are stored of one message, argument or result."""
MASK = re.compile(r"\[secret_[a-z2-7]{12}\]")
MIN_SECRET = 4
"""A shorter secret is masked in its own field only. Elsewhere it would match by chance."""

_NAMES = (
    "pass_?(?:word|wd|phrase|code)|pwd|secret|token|credentials?|authorization|cookie|"
    "(?:api|auth|access|account|client|private|secret|signing)[_ -]?key|pin(?:_?code)?|otp|"
    "cv[vc]2?|security[_ -]?code|card[_ -]?(?:number|no)"
)
_SECRET_NAME = re.compile(rf"(?:^|[^a-z])(?:{_NAMES})(?:_?(?:confirm\w*|hash|value|\d))?$")
_LABELLED = re2.compile(
    rf"(?:(?:^|[^A-Za-z])(?i:{_NAMES})|[a-z](?:Password|Secret|Token))"
    r"""(?:["']?\s{0,3}[:=]\s{0,3}| is )(?:(?:Bearer|Basic) )?"""
    r"""(?:"([^"\n]{1,500})"|'([^'\n]{1,500})'|([^\s"',;&]{1,500}))"""
)
_ANY_NAME = re2.compile(f"(?i){_NAMES}")
_CARD = re2.compile(
    r"[2-6]\d{12,18}|[2-6]\d{3}(?:[ -]\d{4}){3}|3\d{3}[ -]\d{6}[ -]\d{4,5}"  # As cards print them.
)
_DETECTORS = (
    "AWSKeyDetector AzureStorageKeyDetector DiscordBotTokenDetector GitHubTokenDetector "
    "GitLabTokenDetector JwtTokenDetector MailchimpDetector OpenAIDetector PypiTokenDetector "
    "SendGridDetector SlackDetector SquareOAuthDetector StripeDetector TelegramBotTokenDetector"
)
"""Those of detect-secrets that match a key by its form. The others take ordinary ids for keys."""
_NEWER_KEYS = (
    r"sk-[a-z]{2,8}-[\w-]{20,}|sk-\w{32,}|[rs]k_test_\w{24}|whsec_\w{24}|AIza[\w-]{35}|"
    r"github_pat_\w{22}|hf_[A-Za-z]{34}|lsv2_\w{35}"
)
_PRIVATE_KEY = r"-----BEGIN [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-----(?s:.*?)(?:-----END [^-]*-----|$)"
_CREDENTIALS = re2.compile(r"Bearer ([\w.~+/=-]{16,})|://[^\s:/@]*:([^\s/@]+)@")


@dataclass(frozen=True)
class Redactor:
    hook: Callable[[str], str] | None = None
    cut: bool = True
    """Whether very long texts are cut too."""
    key: bytes | None = None
    """Secrets are masked only with a key. Under one key, equal values get equal masks."""
    secrets: frozenset[str] = frozenset()
    """Values that are masked wherever they appear."""
    fields: frozenset[str] = frozenset()
    """Names of fields that were declared secret."""

    def knowing(self, conversation: Conversation, masks: Collection[str] = ()) -> "Redactor":
        """One that also masks, wherever they appear, the values that are secrets in this.

        `masks` are those of earlier turns' secrets. Their values are known no more, so each word
        is tried against them.
        """
        if self.key is None:
            return self
        declared = replace(self, fields=frozenset(_declared_secret(conversation)))
        found = {text for event in conversation["events"] for text in declared._secrets_of(event)}
        found.update(_labelled(conversation.get("comment", "")))
        if masks:
            texts = leaves([conversation["events"], conversation.get("comment")])
            words = {word for _, text in texts for word in _words(str(text))}
            found.update(word for word in words if self._mask(word) in masks)
        return replace(declared, secrets=self.secrets | {s for s in found if len(s) >= MIN_SECRET})

    @property
    def masks(self) -> set[str]:
        return set(map(self._mask, self.secrets))

    def conversation(self, conversation: Conversation) -> Conversation:
        return self.knowing(conversation).applied(conversation)

    def applied(self, conversation: Conversation) -> Conversation:
        """For a conversation whose secrets it knows already."""
        result = conversation | {"events": [self.event(e) for e in conversation["events"]]}
        if "comment" in result:
            result["comment"] = self.text(result["comment"])
        if "stop" in result:
            result["stop"] = self.text(result["stop"])
        return result

    def comment(self, text: str, masked: Conversation) -> str:
        """A comment on a conversation that is masked already."""
        masks = set(MASK.findall(json.dumps(masked["events"])))
        return self.knowing(Conversation(id="", events=[], comment=text), masks).text(text)

    def text(self, text: str) -> str:
        # Cut afterwards: half a secret would not be recognised.
        return self._short(self._hooked(self._masked(text)))

    def event(self, event: Event) -> Event:
        if event["type"] == "call":
            return self.call(event)
        text = self._hooked(self._masked(event["text"]))
        said = event | {"text": self._short(text)}
        return said if said["text"] == text else said | {"cut": True}

    def call(self, call: ToolCall) -> ToolCall:
        """Field by field, so that rules can still be tested on it. An argument that the hook
        changed is marked as cut, since the hook may make different values equal."""
        call = call.copy()
        masked = replace(self, hook=None).value(call["args"]) if self.hook else None
        call["args"] = args = self.value(call["args"])
        changed = [name for name in args if masked and masked.get(name) != args[name]]
        for name, value in args.items() if self.cut else ():
            text = value if isinstance(value, str) else json.dumps(value)
            if len(text) > MAX_KEPT:
                args[name] = self._short(text)
                changed.append(name)
        if changed:
            call["cut_args"] = sorted({*call.get("cut_args", ()), *changed})
        if call["result"] is not None:
            result = self._result(call["result"])
            call["result"] = self._short(result)
            if call["result"] != result:
                call["cut"] = True
        if "context" in call:
            call["context"] = self.value(call["context"])
        if rejection := call.get("rejection"):
            facts = rejection["facts"]
            if self.hook or self.secrets:
                # Other facts may hold a text in pieces, which would not be recognised.
                facts = {name: facts[name] for name in facts if name.startswith("action.args")}
            reason = self.text(rejection["reason"])
            call["rejection"] = {**rejection, "reason": reason, "facts": self.value(facts)}
        return call

    def _result(self, text: str) -> str:
        if (self.hook or self._may_hold_secret(text)) and (value := _data(text)) is not None:
            # Value by value first: over the whole text, a pattern would swallow the quotes.
            hidden = self.value(value)
            return self._hooked(text if hidden == value else json.dumps(hidden, ensure_ascii=False))
        return self._hooked(self._masked(text))

    def value(self, value: Any, name: str = "") -> Any:
        if isinstance(value, dict):
            return {self._name(key): self.value(item, key) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(item, name) for item in value]
        if value is None or isinstance(value, bool):
            return value
        text = str(value)
        secret = self.key is not None and text and self._is_secret(name)
        hidden = self._hooked(self._mask(text) if secret else self._masked(text))
        return value if hidden == text else hidden

    def _name(self, name: str) -> str:
        """A password that is the word `password` must not rename its own field."""
        return self._hooked(name if name.replace("_", "").isalpha() else self._masked(name))

    def _masked(self, text: str) -> str:
        if self.key is None or len(text) < MIN_SECRET:
            return text
        text = whole(text)
        found = [match.span() for match in _keys().finditer(text)]
        found += [match.span(1 if match[1] else 2) for match in _CREDENTIALS.finditer(text)]
        found += [match.span() for match in _CARD.finditer(text) if _is_card(text, *match.span())]
        if self.secrets:
            found += [match.span() for match in self._known.finditer(text)]
        parts, done = [], 0
        for start, end in sorted(found, key=lambda span: (span[0], -span[1])):
            if end > done:
                parts += [text[done:start], self._mask(text[max(start, done) : end])]
                done = end
        return "".join([*parts, text[done:]])

    def _mask(self, secret: str) -> str:
        if self.key is None or MASK.fullmatch(secret):
            return secret
        code = hmac.digest(self.key, secret.encode(errors="replace"), "sha256")
        return f"[secret_{base64.b32encode(code)[:12].decode().lower()}]"

    @cached_property
    def _known(self) -> Any:
        def pattern(secret: str) -> str:
            # A short one counts only as a word of its own.
            word = len(secret) < 8 and secret.isascii() and secret.isalnum()
            return rf"\b{secret}\b" if word else str(re2.escape(secret))

        forms = {form for each in self.secrets for form in (each, json.dumps(each)[1:-1])}
        options = re2.Options()
        options.max_mem, options.longest_match = 1 << 28, True
        return re2.compile("|".join(map(pattern, sorted(forms))), options)

    def _may_hold_secret(self, text: str) -> bool:
        """A quick look that spares most results being read value by value."""
        if self.key is None:
            return False
        text = whole(text)
        patterns = (_keys(r"(?:)"), _CREDENTIALS, _CARD)
        return (
            bool(self.secrets) or self._names_secret(text) or any(p.search(text) for p in patterns)
        )

    def _names_secret(self, text: str) -> bool:
        return bool(_ANY_NAME.search(whole(text))) or any(name in text for name in self.fields)

    def _is_secret(self, name: str) -> bool:
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name[-100:]).lower()
        return name in self.fields or bool(_SECRET_NAME.search(words))

    def _secrets_of(self, event: Event) -> Iterator[str]:
        if event["type"] == "said":
            yield from _labelled(event["text"])
            return
        values: list[Any] = [event["args"], event.get("context")]
        if (result := event["result"]) and self._names_secret(result):
            values.append(_data(result) or result)
        for name, value in leaves(values):
            if self._is_secret(name):
                yield whole(str(value))
            elif isinstance(value, str):
                yield from _labelled(value)

    def _hooked(self, text: str) -> str:
        hidden = self.hook(text) if self.hook else text
        if not isinstance(hidden, str):
            raise InputError(f"`redact` returned {type(hidden).__name__}. Return the text to keep.")
        return hidden

    def _short(self, text: str) -> str:
        return text[:MAX_KEPT] if self.cut else text


def leaves(value: Any) -> Iterator[tuple[str, Any]]:
    """Each text and number in a value, with the name of the nearest field around it."""
    queue = [("", value)]
    for name, each in queue:
        if isinstance(each, dict):
            queue.extend(each.items())
        elif isinstance(each, list | tuple):
            queue.extend((name, item) for item in each)
        elif each is not None and not isinstance(each, bool):
            yield name, each


def mentions(value: Any, secrets: Collection[str]) -> bool:
    texts = (str(leaf) for _, leaf in leaves(value))
    forms = {form for each in secrets for form in (each, json.dumps(each)[1:-1])}
    return any(form in text for text in texts for form in forms)


def _words(text: str) -> set[str]:
    """The pieces of a text that might be a secret, however they are quoted or punctuated."""
    pieces = [text, *text.split(), *re.split(r"[\"']", text), *re.findall(r"\w+", text)]
    ends = (".,:;?)", "\"'`.,:;?()", "\"'`.,:;?()!")
    return {*pieces, *(piece.strip(end) for piece in pieces for end in ends)}


def _data(text: str) -> Any:
    """None unless it is a JSON object or list."""
    try:
        return parse(text) if text.lstrip().startswith(("{", "[")) else None
    except ValueError:
        return None


def _labelled(text: str) -> Iterator[str]:
    """As in `password: hunter2`. A plain word without quotes is more likely prose, as in `the
    token is expired`."""
    for match in _LABELLED.finditer(whole(text)) if len(text) > 2 * MIN_SECRET else ():
        bare = (match[3] or "").rstrip(".)}")
        secret = match[1] or match[2] or (bare if re.search(r"\d|\w[!@#$%^*]", bare) else "")
        if len(secret) >= MIN_SECRET and not MASK.fullmatch(secret):
            yield secret


def _declared_secret(conversation: Conversation) -> Iterator[str]:
    """The fields whose schema says `format: password`, as that of a SecretStr does."""
    queue: list[tuple[str, Any]] = [("", tool) for tool in conversation.get("tools", {}).values()]
    for name, schema in queue:
        if isinstance(schema, list):
            queue.extend((name, each) for each in schema)
        elif isinstance(schema, dict):
            if schema.get("format") == "password":
                yield name
            for keyword, inner in schema.items():
                if keyword == "properties" and isinstance(inner, dict):
                    queue.extend(inner.items())
                elif isinstance(inner, dict | list):
                    queue.append((name, inner))


def _is_card(text: str, start: int, end: int) -> bool:
    """It stands alone, is no decimal's fraction, and has a right check digit."""
    if re.search(r"(\w|\d\.)$", text[max(0, start - 2) : start]) or text[end : end + 1].isalnum():
        return False
    digits = [int(each) for each in reversed(text[start:end]) if each.isdigit()]
    return (sum(digits[::2]) + sum(sum(divmod(2 * each, 10)) for each in digits[1::2])) % 10 == 0


@cache
def _keys(before: str = r"\b") -> Any:
    """RE2 takes linear time on any text, which these patterns would not in Python's engine."""
    from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class

    detectors: Iterable[Any] = get_mapping_from_secret_type_to_class().values()
    forms = [
        f"(?i:{each.pattern})" if each.flags & re.IGNORECASE else each.pattern
        for detector in detectors
        if detector.__name__ in _DETECTORS.split()
        for each in detector.denylist
    ]
    # RE2 cannot look ahead or count past 1,000. A match is extended to its word's end anyway.
    joined = "|".join([*forms, _NEWER_KEYS]).replace(r"(?!\w)", "").replace(",1024}", "}")
    return re2.compile(rf"{before}(?:{joined})[\w=-]*|{_PRIVATE_KEY}")
