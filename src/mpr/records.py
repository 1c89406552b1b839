"""What happened in an episode, as plain JSON: the graph's state and the run folder's lines."""

from typing import Any, Literal, NotRequired

# typing.TypedDict makes Studio's schemas null on Python 3.11.
from typing_extensions import TypedDict

Role = Literal["actor", "reflector", "distiller"]
Layer = Literal["reply", "environment", "constraint", "rule"]
Outcome = Literal["won", "lost", "error", "unjudged"]
"""`unjudged`: a recorded conversation that no evaluator or feedback has judged yet."""
Ruling = Literal["admitted", "merged", "revised", "rejected", "promoted", "demoted", "retired"]
Json = dict[str, Any]


class NativeCall(TypedDict):
    """A call of a tool, made through the model's own tool calling."""

    id: str
    name: str
    args: Json


class Message(TypedDict):
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    tool_calls: NotRequired[list[NativeCall]]
    """On an assistant's message. A `tool` message must follow for each."""
    tool_call_id: NotRequired[str]
    """On a tool's message: the call that it answers."""


class Usage(TypedDict):
    """Tokens and cost are None where the server or the price list does not say."""

    calls: int
    input_tokens: int | None
    output_tokens: int | None
    cost: float | None


class Call(TypedDict):
    """One model call. To keep logs linear, the prompt is a change to the role's previous one."""

    role: Role
    model: str
    keep: int
    """The prompt starts with this many messages of the same role's previous prompt..."""
    sent: list[Message]
    """...and ends with these."""
    reply: str
    partial: NotRequired[str]
    """What the model had written when its reply was cut short. `reply` is then empty."""
    tool_calls: NotRequired[list[NativeCall]]
    usage: Usage
    seconds: float
    cached: bool


class Seen(TypedDict):
    """An `Observation` without the fields that were left at their defaults."""

    text: str
    actions: NotRequired[list[str]]
    won: NotRequired[bool]
    done: NotRequired[bool]
    no_effect: NotRequired[bool]
    progress: NotRequired[bool]
    state: NotRequired[Json]
    sightings: NotRequired[dict[str, list[str]]]
    task: NotRequired[str]
    syntax: NotRequired[dict[str, list[str]]]
    tools: NotRequired[dict[str, list[str]]]
    schemas: NotRequired[dict[str, Any]]
    system: NotRequired[str]
    time: NotRequired[str]
    received: NotRequired[str]
    cut: NotRequired[bool]
    earlier: NotRequired[list[str]]
    """In a turn that was recorded without its conversation: what its earlier turns had done."""


Move = tuple[str, Seen]
"""An action and its result."""


class Hit(TypedDict):
    id: str
    score: float


class Recall(TypedDict):
    """Rules that entered the prompt at this step, and the best that did not."""

    query: str
    injected: list[Hit]
    missed: list[Hit]


class Rejection(TypedDict):
    layer: Layer
    """`reply`: no action could be read. The others are the guard's three layers."""
    rule: str | None
    reason: str
    facts: Json
    """The values that the rule's condition read, by name."""
    rules: NotRequired[list[str]]
    """All the rules that held a call, where there are several."""


class Try(TypedDict):
    """One proposal by the actor."""

    action: str | None
    thought: str
    calls: list[Call]
    rejection: Rejection | None


class Step(TypedDict):
    recall: Recall | None
    tries: list[Try]
    action: str
    """What was executed."""
    by: Literal["actor", "forced", "fallback", "user"]
    """`forced`: the guard left one action, so no model was called."""
    choices: int | None
    """How many actions the guard left, or None where actions are free-form."""
    allowed: list[str] | None
    """Those actions, where rules left fewer than were offered."""
    fired: list[str]
    """Enforced rules that narrowed the choice or rejected a proposal."""
    yielded: list[str]
    """Learned rules that were overridden, since they would have left no action."""
    shadow: list[str]
    """Advisory rules that would have blocked the executed action."""
    result: Seen


class Signal(TypedDict):
    kind: Literal["no_effect", "loop", "rejected", "unreadable", "ignored"]
    step: int
    """Counted from 1, as everywhere."""
    detail: str


class Edit(TypedDict):
    op: Literal["add", "revise", "retire"]
    id: str | None
    """The rule to revise or retire. On `add`: a rule that the distiller calls the same."""
    rule: Json | None
    """The fields of a `Rule`."""


class Lesson(TypedDict):
    """What the reflector and the distiller made of a loss, or of the win that followed one."""

    reflection: str
    blamed: int | None
    cited: NotRequired[int | None]
    """In a conversation: the blamed step, counted from its first turn. `blamed` is None if that
    step belongs to an earlier one."""
    note: NotRequired[str]
    """What the reflector has to say to a retry of this very task."""
    against: NotRequired[str]
    """On a win: the lost episode that the distiller compared it with."""
    ungrounded: str | None
    """Why the reflection was set aside, if it was."""
    edits: list[Edit]
    problems: list[str]
    """What was wrong with the distiller's reply, after its one repair."""
    calls: list[Call]


class Decision(TypedDict):
    """What the gate did with one proposal or rule."""

    rule: str | None
    text: str
    verdict: Ruling
    reason: str


class Shown(TypedDict):
    """A rule as it stood when an episode used it."""

    revision: int
    text: str
    effect: str
    action: str | None
    when: str | None
    status: str


class ShownPlan(TypedDict):
    """A plan that an episode's prompt held as an example."""

    task: str
    goal: str
    actions: list[str]


class Shortened(TypedDict):
    """A win without the steps that it did not need."""

    moves: list[Move]
    replay_steps: int
    """What it cost to find that out."""


class Episode(TypedDict):
    id: str
    kind: Literal["attempt", "trial"]
    """`trial`: played between rounds to test rules. It never counts towards a score."""
    task: str
    attempt: int
    actor: str
    environment: str
    settings: Json
    memory: str | None
    """The version of the memory that it read."""
    start: Seen
    steps: list[Step]
    unfinished: list[Try]
    """Proposals of a last step that was never executed."""
    rules: dict[str, Shown]
    outcome: Outcome
    stop: str
    """Why it ended: won, lost, step limit, stuck, no action, or an error's message."""
    fatal: bool
    """The error would meet other episodes too."""
    signals: list[Signal]
    lesson: Lesson | None
    plans: NotRequired[list[ShownPlan]]
    shortened: NotRequired[Shortened]
    seconds: float


def calls_of(episode: Episode) -> list[Call]:
    """Every model call of an episode, in order."""
    tries = [each for step in episode["steps"] for each in step["tries"]] + episode["unfinished"]
    calls = [call for each in tries for call in each["calls"]]
    return calls + (episode["lesson"]["calls"] if episode["lesson"] else [])


def prompts_of(calls: list[Call]) -> list[list[Message]]:
    """The exact prompt of each of an episode's calls."""
    last: dict[str, list[Message]] = {}
    prompts = []
    for call in calls:
        last[call["role"]] = last.get(call["role"], [])[: call["keep"]] + call["sent"]
        prompts.append(last[call["role"]])
    return prompts


def add_usage(*usages: Usage) -> Usage:
    """The sum. One unknown part makes that total unknown, never too low."""

    def total(values: list[Any]) -> Any:
        return None if None in values else sum(values)

    return Usage(
        calls=sum(usage["calls"] for usage in usages),
        input_tokens=total([usage["input_tokens"] for usage in usages]),
        output_tokens=total([usage["output_tokens"] for usage in usages]),
        cost=total([usage["cost"] for usage in usages]),
    )
