"""Conversations as a source, from a log or from recorded turns, and which source a path names."""

import json
import re
import threading
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count as count_from
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from mpr.config import Config, load_config
from mpr.conversations import search
from mpr.conversations.model import REPLY, Conversation, calls_in, request_of, searched
from mpr.conversations.readers import Place, read_logs, summary_of
from mpr.conversations.readers.files import is_log_name
from mpr.conversations.store import SUFFIX, ConversationStore, Given, Located, locate, store_for
from mpr.conversations.tables import now, rules_in
from mpr.debugger.chats import Chat
from mpr.debugger.impact import HELD, Impact
from mpr.debugger.review import Review, TestedRule, when
from mpr.debugger.views import (
    Filter,
    Overview,
    Progress,
    Row,
    RuleView,
    Source,
    count,
    one_rule,
    verdict_of,
)
from mpr.errors import InputError
from mpr.models.spec import MODEL_FREE, ModelConfig
from mpr.records import Decision, Json
from mpr.rule import StoredRule
from mpr.text import one_line

FOR_LOGS = ("verdicts", "score", "schemas")
MEMORY_MARKER = "mpr-memory.json"
NO_MEMORY = "A verdict is kept with a memory. Name one with --memory."
SAME_AS = {"lost": "failed", "won": "passed"}
"""A run's words are understood too."""
MAX_TESTED_THREADS = 2000
"""In a longer history, rules are tested on a sample."""


class ConversationsView(Source):
    noun, filters = "conversation", ("all", "failed", "passed", "unjudged", "held")
    headings = ("conversation", "verdict", "time", "request")

    def __init__(self, config: Config, store: ConversationStore | None, by: str | None) -> None:
        self.config, self.store, self.by = config, store, by
        self.namespace = config.namespace or "default"
        """Whose rules are reviewed."""
        self._reviews: dict[str, Review] = {}

    @abstractmethod
    def open(self, which: Row | str) -> Chat: ...

    @abstractmethod
    def totals(self) -> search.Totals: ...

    @abstractmethod
    def tools(self) -> list[str]: ...

    @abstractmethod
    def history(self, namespace: str, rules: Sequence[StoredRule]) -> Iterable[Conversation]: ...

    @abstractmethod
    def threads(self, namespace: str, since: str) -> Iterable[Iterable[Conversation]]:
        """Each thread's turns, each with its own events alone."""

    @abstractmethod
    def judge(
        self, chat: Chat, passed: bool, comment: str, turn: search.Turn | None = None
    ) -> list[Decision]:
        """Record a person's verdict on one turn or, with None, on all of them."""

    def namespaces(self) -> list[str]:
        return [self.namespace]

    def teacher(self) -> ModelConfig | None:
        """The model that a failure would be sent to."""
        return None

    def review(self, namespace: str | None = None) -> Review:
        name = namespace or self.namespace
        return self._reviews.setdefault(name, Review(self.config, name, self.history, self.by))

    def headline(self) -> str:
        totals = self.totals()
        verdicts = ((getattr(totals, name), name) for name in ("failed", "passed", "unjudged"))
        parts = [f"{number:,} {name}" for number, name in verdicts if number]
        return " · ".join([count(totals.threads, "conversation"), *parts])

    def read_line(self) -> str:
        totals = self.totals()
        return summary_of(totals.threads, totals.calls, totals.verdicts)

    def json(self) -> Json:
        totals = self.totals()._asdict()
        return {"conversations": totals.pop("threads"), **totals, "problems": self.problems()}

    def problems(self) -> list[str]:
        memory, reviews = self.config.memory, list(self._reviews.values())
        if memory and not _exists(memory) and not (self.store and self.store.exists):
            return [f"There is no memory at {memory} yet."]
        errors = [each.problem for each in reviews if each.problem]
        if len(errors) < len(reviews):  # The memory is there, and these namespaces have no rule.
            errors = [each for each in errors if not isinstance(each, InputError)]
        return list(dict.fromkeys(map(str, errors)))

    def rules(self, first: Sequence[str] = (), progress: Progress | None = None) -> list[RuleView]:
        return list(self.review().waiting(first, progress or str))

    def rules_heading(self, rules: Sequence[RuleView]) -> str:
        left = sum(isinstance(each, TestedRule) and not each.rule.approved for each in rules)
        where = "" if self.namespace == "default" else f" in {one_line(self.namespace)}"
        return f"{count(left, 'rule')} to decide on{where}. They stop: ✗ failed, ✓ passed."

    def rule(self, start: str) -> RuleView | None:
        """None for a rule that only the records still know."""
        id_, review = self._rule_id(start), self.review()
        return review.tested([id_])[0] if id_ in review.rules else None

    def impact(self, since: str = "", until: str = "", progress: Progress = str) -> Impact:
        reviews = [self.review(name) for name in self.namespaces()]
        rules = {id_: rule for each in reviews for id_, rule in each.rules.items()}
        marks = {key: mark for each in reviews for key, mark in each.marks.items()}
        found = Impact(rules, marks, since, until)
        for thread in (each for name in self.namespaces() for each in self.threads(name, since)):
            found.add_thread(turn for turn in thread if _within(turn.get("time"), since, until))
            progress(found.total["turns"])
        return found

    def overview(self, chosen: Filter, progress: Progress = str) -> Overview:
        return self.impact(chosen.since, chosen.until, progress).overview()

    def _rule_id(self, start: str) -> str:
        known = self.review().rules
        if start not in known and re.fullmatch("r[0-9a-f]{8}", start):
            return start
        fix = "`mpr rules list` has the ids." if self.config.memory else "Add --memory."
        return one_rule(start, known, fix)

    def _stopped(self, id_: str, progress: Progress) -> set[str]:
        """The conversations or turns in which the rule would stop a call."""
        tested = self.review().tested([id_], progress) if id_ in self.review().rules else []
        return {call["conversation"] for each in tested for call in each.calls}

    def _check_tool(self, tool: str) -> None:
        if tool and tool not in (tools := self.tools()):
            called = one_line(", ".join(tools), 400) or "none"
            raise InputError(f"No conversation calls `{one_line(tool, 80)}`. Called: {called}.")


class Logged(NamedTuple):
    row: Row
    place: Place
    calls: int
    text: bytes
    """What a search reads. As bytes it takes a quarter of the room of a text with an emoji."""


class LogView(ConversationsView):
    """The log is read once, and only as far as is asked for, so its start is listed at once."""

    def __init__(
        self,
        path: Path,
        config: Config,
        store: ConversationStore | None,
        by: str | None,
        reading: Mapping[str, Any],
    ) -> None:
        """`reading` holds options of `read_logs`."""
        super().__init__(config, store, by)
        self.path, self.name = path.resolve(), one_line(path.resolve().name)
        self._verdicts = store.log_verdicts(self.namespace) if store else None
        self._read_logs = partial(read_logs, path, feedback=self._verdicts, **reading)
        self._logs = self._read_logs()
        self._unread, self._reading = self._logs.placed(), threading.Lock()
        self._read: list[Logged] = []

    def rows(self, chosen: Filter, progress: Progress = str) -> Iterator[Row]:
        only = self.check(SAME_AS.get(chosen.only, chosen.only))
        rule = chosen.rule and self._rule_id(chosen.rule)
        stopped = self._stopped(rule, progress) if rule else set()
        patterns = [_pattern(term) for term in chosen.terms]
        for number, (row, _, _, text) in enumerate(self._entries(), 1):
            progress(number)
            data = row.data
            if (
                (only in ("all", row.outcome) or (only == "held" and data["held"]))
                and (not chosen.tool or chosen.tool in data["tools"])
                and (not rule or rule in data["rules"] or row.id in stopped)
                and _within(data["time"], chosen.since, chosen.until)
                and all(pattern.search(text) for pattern in patterns)
            ):
                yield row
        self._check_tool(chosen.tool)

    def open(self, which: Row | str) -> Chat:
        found = self._read_as(which if isinstance(which, str) else which.id)
        conversation = self._logs.read(found.place)
        given = self._verdicts and self._verdicts.on(found.row.id, request_of(conversation))
        facts = {**conversation, **(given._asdict() | {"judged_by": "person"} if given else {})}
        turn = search.Turn(found.row.id, 0, facts, [], "")
        return Chat(found.row, conversation, [turn], self.review())

    def totals(self) -> search.Totals:
        entries = list(self._entries())
        verdicts = Counter(each.row.outcome for each in entries)
        sizes = (len(entries), len(entries), sum(each.calls for each in entries))
        passed, failed = verdicts["passed"], verdicts["failed"]
        return search.Totals(*sizes, passed, failed, verdicts["unjudged"], passed + failed)

    def read_line(self) -> str:
        self.totals()
        return self._logs.summary

    def tools(self) -> list[str]:
        return sorted({name for each in list(self._read) for name in each.row.data["tools"]})

    def problems(self) -> list[str]:
        found = [*super().problems(), *map(str, self._logs.problems)]
        more = self._logs.problem_count - len(self._logs.problems)
        return [*found, f"And {more:,} more."] if more else found

    def history(self, namespace: str, rules: Sequence[StoredRule]) -> Iterable[Conversation]:
        return self._read_logs()

    def threads(self, namespace: str, since: str) -> Iterable[Iterable[Conversation]]:
        for each in self.history(namespace, ()):
            yield [each | {"events": each["events"][each.get("judged_from", 0) :]}]

    def judge(
        self, chat: Chat, passed: bool, comment: str, turn: search.Turn | None = None
    ) -> list[Decision]:
        from mpr.memory.store.memory import who

        if self._verdicts is None:
            raise InputError(f"{NO_MEMORY} For a server, also give --conversations.")
        self._verdicts.add(chat.conversation, Given(passed, comment, who(self.by), now()))
        old = self._read_as(chat.id)
        self._read[self._read.index(old)] = _logged(old.place, self._logs.read(old.place))
        self.review().forget_tests()
        self.changed = True
        return []

    def _entries(self) -> Iterator[Logged]:
        for index in count_from():
            with self._reading:
                if index == len(self._read):
                    if (found := next(self._unread, None)) is None:
                        return
                    self._read.append(_logged(*found))
            yield self._read[index]

    def _read_as(self, name: str) -> Logged:
        """By its id, or by a start of it that no other has."""
        if exact := next((each for each in self._entries() if each.row.id == name), None):
            return exact
        found = [each for each in self._read if name and each.row.id.startswith(name)]
        _check_found(len(found), name)
        return found[0]


class RecordedView(ConversationsView):
    """SQL lists a page at a time, so the size of the history does not matter."""

    page_size = 500

    def __init__(self, located: Located, config: Config, by: str | None) -> None:
        super().__init__(config, located.store, by)
        self.turns, self.named = located.store, located.run_id
        self.within = located.namespace or config.namespace
        """The one namespace that is listed, or None for all."""
        names = self.namespaces()
        self.namespace = names[0] if len(names) == 1 else "default"
        self.path = self.turns.folder or Path("conversations").resolve()
        home = self.path.name.removesuffix(SUFFIX) if self.turns.folder else self.turns.name
        self.name = one_line(" · ".join(filter(None, [home, self.within])))
        self._totals: search.Totals | None = None

    def namespaces(self) -> list[str]:
        return [self.within] if self.within else self.turns.namespaces() or ["default"]

    def rows(self, chosen: Filter, progress: Progress = str) -> Iterator[Row]:
        only = self.check(SAME_AS.get(chosen.only, chosen.only))
        if self.named:
            yield self._find(self.named, self.within)
            return
        rule = chosen.rule and self._rule_id(chosen.rule)
        tests: Json = {"verdict": "" if only in ("all", "held") else only, "held": only == "held"}
        tests |= {"rule": rule, "also": self._stopped(rule, progress) if rule else ()}
        tests |= {"tool": chosen.tool, "since": chosen.since, "until": chosen.until}
        # An id is searched for too, so that one can be pasted.
        name = chosen.search.strip() if chosen == Filter(search=chosen.search) else ""
        by_id = search.find(self.turns, self.within, name) if len(name) > 5 else []
        seen = {each.id for each in by_id}
        yield from map(_recorded, by_id)
        offset, size = 0, self.page_size + 1
        while page := search.threads(
            self.turns, self.within, search=chosen.terms, limit=size, offset=offset, **tests
        ):
            yield from (_recorded(each) for each in page if each.id not in seen)
            if len(page) < size:
                return
            # Threads that are recorded meanwhile push listed ones on to the next page.
            seen |= {each.id for each in page}
            offset, size = offset + size, 2 * size
        self._check_tool(chosen.tool)

    def open(self, which: Row | str) -> Chat:
        if isinstance(which, str):
            row = self._find(which, self.within)
        else:
            row = self._find(which.id, which.data["namespace"])
        where = (row.data["namespace"], row.id)
        turns = search.turns_of(self.turns, *where)
        return Chat(row, self.turns.get(*where), turns, self.review(where[0]))

    def totals(self) -> search.Totals:
        self._totals = self._totals or search.totals(self.turns, self.within)
        return self._totals

    def tools(self) -> list[str]:
        return [name for name in search.tool_names(self.turns, self.within) if name != REPLY]

    def problems(self) -> list[str]:
        if self.within and self.within not in (known := self.turns.namespaces()) and known:
            others = one_line(", ".join(known), 200)
            return [f"The namespace {self.within!r} has no recorded turn. These have: {others}."]
        return super().problems()

    def rules_heading(self, rules: Sequence[RuleView]) -> str:
        sampled = " They are tested on the newest turns." if self._is_long(self.namespace) else ""
        return super().rules_heading(rules) + sampled

    def history(self, namespace: str, rules: Sequence[StoredRule]) -> Iterable[Conversation]:
        if self._is_long(namespace):
            return self.turns.sample(namespace, {name for rule in rules for name in rule.actions})
        return self.turns.conversations(namespace)

    def threads(self, namespace: str, since: str) -> Iterable[Iterable[Conversation]]:
        turns = search.stream(self.turns, namespace, since)
        return (thread for _, thread in groupby(turns, lambda turn: turn["task"]))

    def teacher(self) -> ModelConfig | None:
        model = self.config.role("distiller") or self.config.role("reflector")
        return None if model is None or model.model in MODEL_FREE else model

    def judge(
        self, chat: Chat, passed: bool, comment: str, turn: search.Turn | None = None
    ) -> list[Decision]:
        whole = turn is None and len(chat.turns) > 1
        id_ = turn.id if turn else chat.id
        return self.feedback(chat.row.data["namespace"], id_, passed, comment, whole)

    def feedback(
        self, namespace: str, id_: str, passed: bool, comment: str, thread: bool
    ) -> list[Decision]:
        """Whoever can open the memory may change its rules anyway, so their word is trusted."""
        from mpr.guard.learner import Learner
        from mpr.memory.store.memory import who
        from mpr.models.chat import open_chat
        from mpr.verdicts import Verdict

        if self.config.memory is None:
            raise InputError(NO_MEMORY)
        turns = self.turns
        if not turns.has(namespace, id_) and not (thread and turns.latest_of(namespace, id_)):
            raise InputError(
                f"{turns.name} has no turn `{one_line(id_, 80)}` in the namespace {namespace!r}. "
                "Give a whole id from `mpr show`, and --namespace, --thread or --log FILE if one "
                "applies."
            )
        model = None if passed else self.teacher()
        with self.review(namespace).opened(embeds=model is not None) as memory:
            learner = Learner(open_chat(model) if model else None, memory, turns)
            verdict = Verdict(passed, comment)
            decisions = learner.feedback(id_, verdict, thread, trusted=True, by=who(self.by))
        self.review(namespace).forget_tests()
        self.changed, self._totals = True, None
        return decisions

    def _find(self, name: str, namespace: str | None) -> Row:
        found = search.find(self.turns, namespace, name)
        if len({each.namespace for each in found}) > 1:
            raise InputError(f"`{one_line(name, 80)}` is in several namespaces. Add --namespace.")
        _check_found(len(found), name)
        return _recorded(found[0])

    def _is_long(self, namespace: str) -> bool:
        return bool(search.threads(self.turns, namespace, limit=1, offset=MAX_TESTED_THREADS))


def open_conversations(
    place: str | Path | None, flags: Mapping[str, Any], by: str | None = None
) -> ConversationsView:
    """A log, or recorded turns by their own place or their memory's. Nothing is listed yet."""
    reading = {name: flags[name] for name in FOR_LOGS if flags.get(name)}
    flags = {name: value for name, value in flags.items() if name not in FOR_LOGS}
    config, text = load_config(flags), str(place or "")
    is_memory = text.startswith(("http://", "https://")) or Path(text, MEMORY_MARKER).exists()
    located = locate(text, config.conversations) if text and not is_memory else None
    folder = located.store.folder if located else None
    if text and (is_memory or folder == Path(f"{Path(text).expanduser().resolve()}{SUFFIX}")):
        if flags.get("memory") and Path(flags["memory"]).resolve() != Path(text).resolve():
            raise InputError(f"{text} is a memory, and --memory names another. Drop one.")
        config, text, located = load_config({**flags, "memory": text}), "", None
    elif folder and folder.name.endswith(SUFFIX) and not flags.get("memory"):
        config = load_config({**flags, "memory": str(folder).removesuffix(SUFFIX)})
    if reading and (located or not text):
        raise InputError(f"--{next(iter(reading))} applies only to a log. Leave it out here.")
    if located:  # The memory's marks and evidence may be in that database too.
        where = str(folder or located.store.engine.url.render_as_string(hide_password=False))
        config = config.model_copy(update={"conversations": where})
    store = store_for(config.memory, config.conversations)
    if located:
        if located.namespace and flags.get("namespace") not in (None, located.namespace):
            raise InputError(f"That belongs to another namespace than {config.namespace!r}.")
        return RecordedView(located, config, by)
    if text:
        if not _exists(text):
            raise InputError(f"{text} is not a log, a memory or a run folder: it does not exist.")
        return LogView(_log_path(Path(text).expanduser()), config, store, by, reading)
    if store is None:
        raise InputError(
            "Name a log, a memory or a run folder. For a memory on a server, add --conversations "
            "with what the application gave as `conversations=`."
        )
    if not store.exists and not (config.memory and _exists(config.memory)):
        memory = f"There is no memory at {config.memory}. " if config.memory else ""
        raise InputError(f"{memory}No turn is recorded in {store.name}. Check the path.")
    if not store.exists and config.conversations and not _exists(config.conversations):
        raise InputError(f"{store.name} does not exist. Check --conversations.")
    return RecordedView(Located(store), config, by)


def _log_path(path: Path) -> Path:
    if path.is_dir() and not any(map(is_log_name, path.iterdir())):
        raise InputError(f"{path} is not a run folder or a memory, and holds no log or turn.")
    return path


def _exists(location: str) -> bool:
    return location.startswith(("http://", "https://")) or Path(location).expanduser().exists()


def _check_found(found: int, name: str) -> None:
    if found != 1:
        many = "Several conversations match" if found else "No conversation matches"
        raise InputError(f"{many} `{one_line(name, 80)}`. `mpr show` lists their ids.")


def _within(time: str | None, since: str, until: str) -> bool:
    return not (since or until) or (time is not None and since <= time[:10] <= (until or "9999"))


def _row(data: Json) -> Row:
    notes = [data["verdict"]]
    if data.get("judged_by") == "model":
        notes = [f"{data['verdict']} (model)"]
    if data["held"]:
        notes.append(f"{data['held']} held")
    turns = [count(data["turns"], "turn")] if data["turns"] > 1 else []
    about = one_line(" · ".join([*notes, *turns, ", ".join(data["tools"]) or "no tool call"]))
    title, group = (
        one_line(data["request"]) or "(no request)",
        f"{data.get('namespace')} {data['id']}",
    )
    return Row(
        data["id"],
        data["verdict"],
        title,
        " · ".join(notes),
        when(data["time"]),
        about,
        group,
        data,
    )


def _recorded(thread: search.ThreadRow) -> Row:
    return _row(thread._asdict() | {"tools": [name for name in thread.tools if name != REPLY]})


def _logged(place: Place, conversation: Conversation) -> Logged:
    events = conversation["events"]
    calls = calls_in(events)
    tools = [call["name"] for call in calls if call["name"] != REPLY]
    data = {
        "id": conversation["id"],
        "verdict": verdict_of(conversation.get("passed")),
        "judged_by": conversation.get("judged_by"),
        "time": conversation.get("time"),
        "request": request_of(conversation)[:300],
        "turns": 1,
        "held": sum(call["status"] in HELD for call in calls),
        "tools": list(dict.fromkeys(tools)),
        "rules": sorted({*conversation.get("recalled", ()), *rules_in(events)}),
    }
    texts = [conversation["id"], conversation.get("comment", ""), *map(searched, events)]
    return Logged(_row(data), place, len(tools), _lowered("\0".join(texts)))


def _lowered(text: str) -> bytes:
    return text.lower().encode(errors="replace")


def _pattern(term: str) -> re.Pattern[bytes]:
    """Across any spaces, and also as a tool's JSON would escape its usual cases."""
    cases = (term, term.upper(), term.title())
    forms = {term, *(json.dumps(each)[1:-1] for each in cases)}
    words = {_lowered(form) for form in forms}
    return re.compile(b"|".join(rb"\s+".join(map(re.escape, form.split())) for form in words))
