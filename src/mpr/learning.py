"""`mpr.learn` and `mpr.judge`: rules from a policy, a sentence or logs, and verdicts on logs."""

import csv
import io
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TextIO, cast

from mpr.backtesting import Schemas, known_tools, open_logs, reading_of, store_of
from mpr.conversations.model import Conversation, FailureTest
from mpr.conversations.readers import Logs, Source
from mpr.errors import EpisodeError, InputError
from mpr.graphs.learning import learning_graph
from mpr.memory.learning.backtest import Reading
from mpr.memory.learning.calls.corpus import Corpus
from mpr.memory.learning.calls.judge import (
    COLUMNS,
    Agreement,
    Judge,
    Judgement,
    agreement,
    sure,
    write_rows,
)
from mpr.memory.learning.calls.policy import parts_of
from mpr.memory.learning.calls.prompting import Asker
from mpr.memory.learning.gate import History
from mpr.memory.learning.ledger import Ledger
from mpr.memory.store.memory import RuleMemory
from mpr.models.budget import Budget
from mpr.models.chat import Chat, open_chat
from mpr.models.spec import MODEL_FREE
from mpr.models.wrapped import Model, model_name
from mpr.nodes.learning.context import MAX_CALLS, Learned, LearningContext, Options
from mpr.records import Role, Usage
from mpr.rule import MAX_TEXT, digest
from mpr.runs.journal import RunJournal, new_header
from mpr.text import read_user_file

MAX_POLICY = 200_000
MAX_VERDICTS = 50_000_000
ROLES: tuple[Role, ...] = ("reflector", "distiller")


def learn(
    logs: Source | None = None,
    model: Model | None = None,
    memory: RuleMemory | str | Path | None = None,
    *,
    policy: str | Path | None = None,
    sentence: str | None = None,
    schemas: Schemas | None = None,
    tools: str | re.Pattern[str] | None = None,
    max_false_blocks: float | None = None,
    max_rules: int | None = None,
    hold_out: float | None = None,
    repairs: int | None = None,
    max_calls: int | None = None,
    max_tokens: int | None = None,
    max_cost: float | None = None,
    out: str | Path | None = None,
    verdicts: str | Path | None = None,
    score: str | None = None,
    redact: Callable[[str], str] | None = None,
    failed: FailureTest | None = None,
) -> Learned:
    """Learn rules, and add them to the memory, where they await approval.

    With no `logs` it reads the turns recorded for the memory, if there are any. With no model it
    only mines. `policy` is a text or a `Path`; left out, it is the logs' system prompt, and ""
    shows the model none. A `sentence` is one rule of your own, and nothing else is then learned.
    The rest are the flags of `mpr learn` and the arguments of `read_logs`.
    """
    if memory is None:
        raise InputError('Name the memory, as in mpr.learn(logs, model, memory="rules").')
    options = Options.of(
        tools=tools,
        max_false_blocks=max_false_blocks,
        max_rules=max_rules,
        hold_out=hold_out,
        repairs=repairs,
        max_calls=max_calls,
    )
    chats = open_chats(dict.fromkeys(ROLES, model), Budget(max_tokens, max_cost))
    store = memory if isinstance(memory, RuleMemory) else RuleMemory(memory)
    given = Input(logs, policy, sentence, schemas, verdicts, score, redact, failed)
    return run(prepare(given, store, options, chats), None if out is None else Path(out))


@dataclass(frozen=True)
class Input:
    """What to learn from, or to judge. The fields are the arguments of `learn`."""

    logs: Source | None = None
    policy: str | Path | None = None
    sentence: str | None = None
    schemas: Schemas | None = None
    verdicts: str | Path | None = None
    score: str | None = None
    redact: Callable[[str], str] | None = None
    failed: FailureTest | None = None

    def read_policy(self) -> str | None:
        """The text of the policy or the sentence. None leaves it to the logs' system prompt."""
        policy, sentence = self.policy, self.sentence
        if sentence is not None and policy is not None:
            raise InputError("Give a policy or a sentence, not both.")
        if sentence is not None and not 0 < len(sentence.strip()) <= MAX_TEXT:
            raise InputError(f"A rule has 1 to {MAX_TEXT} characters. Give more as a --policy.")
        if isinstance(policy, str) and re.fullmatch(r"\S+\.(md|txt)", policy):
            raise InputError(f"policy= is the policy's text. For a file, pass Path({policy!r}).")
        if isinstance(policy, Path):
            if policy.suffix.lower() in (".pdf", ".doc", ".docx", ".odt", ".rtf"):
                raise InputError(f"{policy} is not plain text. Export it as .txt or .md first.")
            if not (text := read_user_file(policy.expanduser(), MAX_POLICY, "policy").strip()):
                raise InputError(f"The policy {policy} is empty. To show none, use --no-policy.")
            return text
        return policy if sentence is None else sentence.strip()

    def conversations(self, memory: RuleMemory | None) -> Iterable[Conversation]:
        names = ("verdicts", "score", "redact", "failed")
        options = {name: getattr(self, name) for name in names}
        if self.logs is not None:
            return open_logs(self.logs, memory, self.schemas, **options)
        if given := [name for name in names if options[name] is not None]:
            raise InputError(f"`{given[0]}` is for logs. Name them, or leave it out.")
        store = memory and store_of(memory)
        return store.conversations(memory.namespace) if memory and store else ()


def writers(models: Mapping[Role, Model | None]) -> dict[Role, Model]:
    """A model that is named for one of the two roles fills both."""
    given = {role: models.get(role) for role in ROLES}
    able = {r: m for r, m in given.items() if m is not None and model_name(m) not in MODEL_FREE}
    return {role: able.get(role, next(iter(able.values()))) for role in ROLES} if able else {}


def open_chats(
    models: Mapping[Role, Model | None], budget: Budget, cache: Path | None = None
) -> dict[Role, Chat]:
    return {r: open_chat(model, budget=budget, cache=cache) for r, model in writers(models).items()}


def prepare(
    given: Input,
    memory: RuleMemory,
    options: Options,
    chats: dict[Role, Chat],
    with_model: bool = False,
) -> LearningContext:
    """Read the input, and refuse what cannot work. Nothing is asked or written yet.

    `with_model` is for a dry run, which opens no chat.
    """
    if memory.frozen:
        raise InputError("A frozen memory cannot learn. Open it without frozen=True.")
    policy, with_model = given.read_policy(), with_model or bool(chats)
    if policy and not with_model:
        raise InputError("Only a model can read a policy or a sentence. Add --model.")
    tools, read = known_tools(memory, given.schemas), given.conversations(memory)
    corpus = Corpus(read, 0 if given.sentence else options.hold_out, tools)
    reading = reading_of(read if isinstance(read, Logs) else None)
    if not corpus.trails and not policy:
        raise InputError(
            "There is nothing to learn from: this memory has no recorded turns. Name some logs, "
            "or give --policy FILE --schemas FILE --model MODEL."
        )
    if not corpus.trails and not tools:
        raise InputError(
            "The agent's tools are not known. Give --schemas FILE, a JSON list of them in "
            "OpenAI's, Anthropic's or MCP's form, or name some logs."
        )
    if not with_model and all(trail.passed is None for trail in corpus.trails.values()):
        raise InputError(
            f"None of the {len(corpus.trails):,} conversations has a verdict. Add --model to have "
            "them judged, or run `mpr judge` first to check its verdicts. To give your own, add "
            "`passed` to each, or name a feedback score (--score) or a CSV file (--verdicts). "
            + "".join(reading["problems"][:1])
        )
    text = _masked_policy(policy, corpus) if with_model else ""
    if policy and (needed := len(parts_of(text)) + 1) > options.max_calls:
        raise InputError(f"The policy is too long for --max-calls. Give at least {needed}.")
    schemas = {} if given.schemas is None else tools
    sentence = given.sentence is not None
    context = LearningContext(corpus, reading, memory, options, text, chats, schemas, sentence)
    # A wrong pattern or a broken memory must show before a folder is made or a call is paid for.
    _ = context.named_tools
    context.snapshot.check_embedder()
    return context


def with_journal(context: LearningContext, folder: Path) -> LearningContext:
    """Opening a folder that holds the same run resumes it.

    Its prompts quote customers, so it is its owner's alone, and goes when their turns do.
    """
    corpus = context.corpus
    verdicts = [each.get("passed") for each in corpus.conversations.values()]
    identity = {
        "logs": digest([corpus.fingerprint, verdicts])[:16],
        "policy": digest([context.policy, context.sentence])[:16],
        "schemas": digest([(n, tool["parameters"]) for n, tool in corpus.tools.items()])[:16],
        "models": {role: context.chats[role].name if context.chats else None for role in ROLES},
        **context.options.model_dump(mode="json"),
    }
    header = new_header("learn", identity, memory_version=context.snapshot.version)
    with ExitStack() as on_error:
        journal = on_error.enter_context(RunJournal(folder, header))
        folder.chmod(0o700)
        if corpus.trails and (store := store_of(context.memory)):
            store.attach(context.memory.namespace, folder)
        on_error.pop_all()
    return replace(context, journal=journal)


def run(context: LearningContext, out: Path | None) -> Learned:
    context = context if out is None else with_journal(context, out)
    try:
        return cast(Learned, learning_graph(lambda _: context).invoke({})["report"])
    except EpisodeError as error:
        if out is None:
            raise
        resume = f"The replies so far are kept. To go on from them, add --out {out}."
        raise type(error)(f"{error} {resume}", error.final) from error
    finally:
        if context.journal:
            context.journal.close()


class Verdicts(Reading):
    """What `mpr judge` gives back. The counts are of this command's own work."""

    conversations: int
    calls: int
    verdicts: int
    """Those that came with the logs."""
    earlier: int
    """Conversations that the file had already."""
    passed: int
    failed: int
    unsure: int
    left: int
    """Those that it did not get to, or on which the model gave no usable answer."""
    agreement: Agreement
    model_calls: int
    """Those that were made, or that a dry run would make."""
    usage: Usage
    out: str


def judge(
    logs: Source,
    model: Model,
    out: str | Path = "verdicts.csv",
    *,
    policy: str | Path | None = None,
    max_calls: int = MAX_CALLS,
    max_tokens: int | None = None,
    max_cost: float | None = None,
    score: str | None = None,
    redact: Callable[[str], str] | None = None,
    failed: FailureTest | None = None,
) -> Verdicts:
    """Have a model judge conversations, into a CSV file that `verdicts=` reads.

    Rows that the file has stay as they are, so repeating the call judges more.
    """
    if not (chats := open_chats({"reflector": model}, Budget(max_tokens, max_cost))):
        raise InputError('Name a model that can read, as in mpr.judge(logs, "openai:gpt-4.1").')
    given = Input(logs, policy, score=score, redact=redact, failed=failed)
    return judge_into(Path(out), given, Asker(chats), max_calls)


def judge_into(
    out: Path, given: Input, asker: Asker, max_calls: int, memory: RuleMemory | None = None
) -> Verdicts:
    """With no chats, it is a dry run. Those that the memory's rules stop are judged early."""
    if max_calls < 1:
        raise InputError("--max-calls (max_calls= in Python) must be at least 1.")
    out, policy = out.expanduser(), given.read_policy()
    done, read = _ids_in(out), cast(Logs, given.conversations(memory))
    earlier = 0

    def is_new(conversation: Conversation) -> bool:
        nonlocal earlier
        earlier += conversation["id"] in done
        return conversation["id"] not in done

    corpus = Corpus(filter(is_new, read))
    reading, stopped = reading_of(read), []
    if memory is not None:
        history = History(lambda: corpus.open, snapshot := memory.snapshot())
        stopped = [history.test(rule).stopped_unjudged("") for rule in Ledger(snapshot).stopping]
    model = Judge(corpus, _masked_policy(policy, corpus))
    batches = model.batches(max_calls, stopped)
    judgements: dict[str, Judgement] = {}
    if asker.chats and batches:
        with _appending(out) as file:

            def keep(ids: Sequence[str], reply: str, shown: list[str]) -> None:
                write_rows(file, found := model.read(ids, reply, shown), corpus)
                judgements.update(found)

            asker.each("Judging", "reflector", batches, model.prompt, keep)
    used = sure(judgements)
    reached = len(judgements) if asker.chats else sum(map(len, batches))
    return Verdicts(
        conversations=read.count,
        calls=read.calls,
        verdicts=read.verdicts,
        earlier=earlier,
        passed=sum(used.values()),
        failed=len(used) - sum(used.values()),
        unsure=len(judgements) - len(used),
        left=read.count - earlier - reached,
        agreement=agreement(judgements, corpus),
        model_calls=len(batches),
        usage=asker.usage,
        out=str(out),
        **reading,
    )


def _masked_policy(policy: str | None, corpus: Corpus) -> str:
    return corpus.redactor.text(corpus.system_prompt if policy is None else policy)


def _ids_in(path: Path) -> set[str]:
    """Of a file that `mpr judge` wrote. Rows cannot be added to any other."""
    if not path.exists() or not (text := read_user_file(path, MAX_VERDICTS, "verdict file")):
        return set()
    header = ",".join(COLUMNS)
    if not text.startswith(f"{header}\n") or header.encode() not in path.read_bytes()[:100]:
        raise InputError(
            f"{path} exists, and is not a CSV file (UTF-8, with commas) that starts with "
            f"{header}. Name another file with --out."
        )
    ids = (row[0].strip() for row in csv.reader(io.StringIO(text)) if row)
    return {spelling for id in ids for spelling in (id, id.removeprefix("'"))}


def _appending(path: Path) -> TextIO:
    """The comments quote customers, so a new file is its owner's alone."""
    path.parent.mkdir(parents=True, exist_ok=True)
    before = path.read_bytes() if path.exists() else b""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    file = os.fdopen(descriptor, "a", encoding="utf-8", errors="backslashreplace", newline="")
    if not before:
        csv.writer(file).writerow(COLUMNS)
    elif not before.endswith(b"\n"):
        file.write("\r\n")
    return file
