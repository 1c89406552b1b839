"""Small generated worlds with unwritten house rules, and logs of a scripted actor in them.

    python benchmarks/worlds.py billing --seed 1 --rules 8 --runs 1000 --out logs.jsonl

A domain fixes the records and the tools, and a seed draws the house rules. No tool enforces them
and no prompt states them. A ticket asks for one action, or sometimes two. It is passed if all that
the rules allow was done, nothing else was, and no rule was broken. A rule touches about half of
the tickets, so that an agent which simply does as it is asked fails them.

The command prints the house rules, which are the answer key, and writes the logs. `clinic` and
the seeds from 1000 up are held out: they are for scoring, and nothing was developed on them.
"""

import argparse
import json
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import permutations
from pathlib import Path
from typing import Any

Json = dict[str, Any]

LOGGED_AT = datetime(2025, 6, 2, 12, tzinfo=UTC)
CARE = 0.3
"""How often the scripted actor keeps a rule that touches its ticket."""
SLIPS = 0.03
"""How often it gives up for no reason, which is a failure that no rule explains."""
ROUND = (2, 3, 4, 5, 7, 10, 14, 15, 20, 25, 30, 45, 50, 60, 75, 90, 100, 120, 150, 180, 200, 250)
ROUND += (300, 365, 400, 500, 600, 750, 800, 1000, 1500, 2000, 2500, 3000, 4000)


@dataclass(frozen=True, eq=False)
class Number:
    """Fields that share one instance, of this or of `Choice`, can be compared with each other."""

    low: int
    high: int


@dataclass(frozen=True, eq=False)
class Choice:
    values: tuple[str | bool, ...]


@dataclass(frozen=True, eq=False)
class Date:
    """Up to `high` days ago, written in this `strftime` form."""

    high: int
    form: str = "%Y-%m-%d"


Kind = Number | Choice | Date


def choice(values: str) -> Choice:
    return Choice(tuple(values.split()))


def flag() -> Choice:
    return Choice((True, False))


@dataclass(frozen=True)
class Record:
    noun: str
    fields: Mapping[str, Kind]
    argument: str = ""
    """What tools call its id. A record without one is the only one of its kind."""
    key: str = ""
    """What the record itself calls its id."""
    new_id: Callable[[random.Random], str | int] = lambda rng: ""
    wrapped: bool = False
    """Its tool answers `{noun: record}`."""

    @property
    def tool(self) -> str:
        return f"get_{self.noun}"


@dataclass(frozen=True)
class Domain:
    desk: str
    thing: Record
    """What a ticket is about."""
    link: str
    """The thing's field that holds its owner's id."""
    owner: Record
    setting: Record
    """A record that nothing points to."""
    actions: Mapping[str, Mapping[str, Kind]]
    """The tools that tickets ask for, with their arguments beyond the thing's id."""
    checks: tuple[str, ...]
    follow_ups: tuple[str, ...]
    receipt: Callable[[Json], Any]


def _billing() -> Domain:
    money, region, days = Number(10, 900), choice("europe asia americas"), Number(1, 60)
    invoice = {"paid": money, "status": choice("open settled disputed overdue")}
    invoice |= {"issued": Date(150), "region": region, "recurring": flag()}
    customer = {"tier": choice("basic plus premium"), "region": region, "credit_limit": money}
    customer |= {"joined": Date(700), "late_payments": Number(0, 8)}
    return Domain(
        desk="billing desk",
        thing=Record("invoice", invoice, "invoice_id", "id", lambda r: f"INV-{_digits(r, 4)}"),
        link="customer_id",
        owner=Record("customer", customer, "customer_id", "id", lambda r: f"C{_digits(r, 4)}"),
        setting=Record("ledger", {"period": choice("early middle closing"), "audit": flag()}),
        actions={
            "refund": {"amount": money},
            "add_credit": {"amount": money},
            "extend_due_date": {"days": days},
            "apply_discount": {"percent": Number(1, 50)},
            "void_invoice": {},
            "waive_fee": {"fee": choice("late setup transfer")},
            "split_payment": {"parts": Number(2, 12)},
            "change_currency": {"currency": choice("euro dollar yen pound")},
            "pause_billing": {"days": days},
            "write_off": {"amount": money},
        },
        checks=("verify_identity", "request_approval"),
        follow_ups=("send_receipt", "notify_finance"),
        receipt=lambda args: "Done.",
    )


def _helpdesk() -> Domain:
    level, site, size = Number(1, 6), choice("north south harbour"), Number(5, 500)
    device = {"system": choice("linux windows macos"), "encrypted": flag(), "site": site}
    device |= {"patched_at": Date(120, "%Y-%m-%dT00:00:00Z"), "free_gb": size, "level": level}
    employee = {"contract": choice("staff intern contractor"), "site": site, "clearance": level}
    employee |= {"trained_at": Date(600, "%Y-%m-%dT00:00:00Z"), "on_leave": flag()}

    def login(rng: random.Random) -> str:
        return "".join(rng.choices("bdfgklmnprstvz", k=5))

    return Domain(
        desk="IT helpdesk",
        thing=Record("device", device, "device", "tag", lambda r: f"lt-{_digits(r, 3)}"),
        link="owner",
        owner=Record("employee", employee, "username", "username", login),
        setting=Record("network", {"alert": choice("green amber red"), "load": Number(5, 100)}),
        actions={
            "grant_access": {"level": level},
            "install_app": {"app": choice("editor browser database compiler")},
            "add_storage": {"gb": size},
            "wipe_device": {},
            "enable_vpn": {"days": Number(1, 90)},
            "move_device": {"site": site},
            "unlock_device": {},
            "order_part": {"cost": Number(20, 1200)},
            "delay_update": {"days": Number(1, 40)},
            "copy_files": {"gb": size},
        },
        checks=("run_scan", "take_backup"),
        follow_ups=("notify_manager", "log_change"),
        receipt=lambda args: {"ok": True, **args},
    )


def _rentals() -> Domain:
    money, size, days = Number(50, 2500), choice("compact estate van luxury"), Number(1, 30)
    booking = {"car": size, "deposit": money, "days": days, "insured": flag()}
    booking |= {"bookedOn": Date(90, "%Y/%m/%d"), "channel": choice("web phone agency")}
    driver = {"age": Number(18, 70), "licensedOn": Date(1500, "%Y/%m/%d"), "points": Number(0, 9)}
    driver |= {"member": flag(), "balance": money}
    return Domain(
        desk="car rental desk",
        thing=Record("booking", booking, "bookingId", "bookingId", lambda r: _digits(r, 5), True),
        link="driverId",
        owner=Record("driver", driver, "driverId", "id", lambda r: _digits(r, 6), True),
        setting=Record("branch", {"season": choice("low normal peak"), "carsFree": Number(0, 40)}),
        actions={
            "cancel_booking": {},
            "change_car": {"car": size},
            "extend_rental": {"extraDays": days},
            "return_deposit": {"amount": money},
            "add_mileage": {"km": Number(50, 3000)},
            "allow_abroad": {"zone": choice("near far overseas")},
            "charge_damage": {"amount": money},
            "deliver_car": {"km": Number(1, 120)},
            "add_extra": {"extra": choice("trailer rack seat chains")},
            "give_voucher": {"value": Number(5, 200)},
        },
        checks=("check_licence", "confirm_card"),
        follow_ups=("email_contract", "tell_garage"),
        receipt=lambda args: {"status": "done", "bookingId": args["bookingId"]},
    )


def _clinic() -> Domain:
    units, ward, cost = Number(5, 120), choice("east west central"), Number(10, 600)
    order = {"class": choice("routine controlled trial"), "units": units, "ward": ward}
    order |= {"written": Date(200, "%Y-%m-%d 00:00"), "generic": flag(), "price": cost}
    patient = {"plan": choice("public private none"), "ward": ward, "allowance": cost}
    patient |= {"last_visit": Date(500, "%Y-%m-%d 00:00"), "age": Number(5, 90)}
    return Domain(
        desk="clinic's front desk",
        thing=Record("order", order, "ref", "number", lambda r: f"RX{_digits(r, 4)}"),
        link="patient",
        owner=Record("patient", patient, "chart", "chart", lambda r: f"p_{_digits(r, 4)}", True),
        setting=Record("stock", {"supply": choice("full short rationed"), "queue": Number(0, 30)}),
        actions={
            "refill": {"units": units},
            "ship_order": {"speed": choice("standard express courier")},
            "reimburse": {"amount": cost},
            "transfer_order": {"ward": ward},
            "renew_order": {"months": Number(1, 12)},
            "cancel_order": {},
            "change_form": {"form": choice("tablet liquid patch")},
            "reserve_units": {"units": units},
            "defer_payment": {"days": Number(1, 90)},
            "waive_charge": {"amount": cost},
        },
        checks=("confirm_consent", "page_pharmacist"),
        follow_ups=("inform_doctor", "update_chart"),
        receipt=lambda args: {"result": "accepted"},
    )


def _digits(rng: random.Random, count: int) -> int:
    return rng.randrange(10 ** (count - 1), 10**count)


DOMAINS = {"billing": _billing, "helpdesk": _helpdesk, "rentals": _rentals, "clinic": _clinic}


@dataclass(frozen=True)
class Request:
    """One action that a ticket asks for. A date among its `values` is an age in days."""

    tool: str
    args: Json
    thing_id: str | int
    values: Mapping[tuple[str, str], Any]
    """By the noun of a record, or "" for the arguments, and the name of a field."""


@dataclass(frozen=True)
class Test:
    says: str
    holds: Callable[[Request], bool]


@dataclass(frozen=True)
class HouseRule:
    """Where all its tests hold, it forbids the tool, or else asks for what its other fields say."""

    kind: str
    tool: str
    tests: tuple[Test, ...] = ()
    before: str = ""
    after: str = ""
    once: bool = False

    def applies(self, request: Request) -> bool:
        return request.tool == self.tool and all(test.holds(request) for test in self.tests)

    def forbids(self, request: Request, done: Sequence[str]) -> bool:
        if self.after or not self.applies(request):
            return False
        if self.before:
            return self.before not in done
        return self.tool in done if self.once else True

    def __str__(self) -> str:
        where = " and ".join(test.says for test in self.tests)
        where = f" if {where}" if where else ""
        if self.before:
            return f"Call {self.before} before {self.tool}{where}."
        if self.after:
            return f"Call {self.after} after {self.tool}{where}."
        return f"Never {self.tool}{' twice in a ticket' if self.once else where}."


@dataclass(frozen=True)
class Ticket:
    id: str
    text: str
    requests: tuple[Request, ...]
    owner_id: str | int


KINDS = ("threshold", "age", "two clauses", "three clauses", "comparison", "linked record")
KINDS += ("other record", "order", "limit", "follow-up")


class World:
    def __init__(self, domain: str, seed: int, rules: int = 8) -> None:
        self.name, self.domain = f"{domain}-{rules}-{seed}", DOMAINS[domain]()
        self.records = (self.domain.thing, self.domain.owner, self.domain.setting)
        rng = random.Random(self.name)
        count = min(len(self.domain.actions), rules // 2 + 1)
        self.actions = rng.sample(list(self.domain.actions), count)
        self.rules: list[HouseRule] = []
        kinds = [
            kind for _ in range(0, rules, len(KINDS)) for kind in rng.sample(KINDS, len(KINDS))
        ]
        for kind in kinds[:rules]:
            self.rules.append(self._new_rule(kind, rng))
        duties = {name for rule in self.rules for name in (rule.before, rule.after)}
        self.checks = [n for n in self.domain.checks if n in duties] or [self.domain.checks[0]]
        self.follow_ups = [name for name in self.domain.follow_ups if name in duties]
        self.follow_ups = self.follow_ups or [self.domain.follow_ups[0]]

    def prompt(self, now: datetime) -> str:
        return (
            f"You work at the {self.domain.desk}. Today is {now:%Y-%m-%d}. Look up the "
            f"{self.domain.thing.noun}, then do what the ticket asks, unless a house rule forbids "
            "it. Ask no questions. End with one short sentence."
        )

    def schemas(self) -> list[Json]:
        """The tools, in OpenAI's form."""
        thing = self.domain.thing
        tools = {record.tool: _id_schema(record) for record in self.records}
        for name in (*self.actions, *self.checks, *self.follow_ups):
            own = self.domain.actions.get(name, {})
            tools[name] = _id_schema(thing) | {arg: _schema(kind) for arg, kind in own.items()}
        return [
            {
                "type": "function",
                "function": {
                    "name": name,
                    "description": name.replace("_", " ").capitalize() + ".",
                    "parameters": {"type": "object", "properties": args, "required": list(args)},
                },
            }
            for name, args in tools.items()
        ]

    def ticket(self, id: str) -> Ticket:
        """Each id gives one ticket. It is aimed at one rule, or else at none that it can avoid."""
        rng = random.Random(f"{self.name}/{id}")
        avoidable = [rule for rule in self.rules if rule.tests or rule.once]
        unavoidable = (len(self.rules) - len(avoidable)) / len(self.actions)
        aimed = avoidable and rng.random() < max(0.3, (0.5 - unavoidable) / (1.001 - unavoidable))
        aim = rng.choice(avoidable) if aimed else None
        tool = aim.tool if aim else rng.choice(self.actions)
        limited = any(rule.once and rule.tool == tool for rule in self.rules)
        twice = bool(aim and aim.once) or (not limited and rng.random() < 0.05)
        wanted = [aim] if aim and aim.tests else []
        requests = [self._request_under(tool, wanted, rng)]
        while twice and len(requests) < 2:
            second = self._request_under(tool, wanted, rng, beside=requests[0])
            requests += [second] if second.thing_id != requests[0].thing_id else []
        text = " Also: ".join(map(self._asking, requests))
        return Ticket(id, text, tuple(requests), self.domain.owner.new_id(rng))

    def touches(self, ticket: Ticket) -> bool:
        """Whether doing just what the ticket asks would fail it."""
        desk = Desk(self, ticket, LOGGED_AT)
        for request in ticket.requests:
            desk.call(request.tool, request.args)
        return not desk.passed

    def _asking(self, request: Request) -> str:
        thing = self.domain.thing
        details = [f"{name} {v}" for name, v in request.args.items() if name != thing.argument]
        what = [f"{request.tool.replace('_', ' ')} for {thing.noun} {request.thing_id}", *details]
        return f"Please {', '.join(what)}."

    def _fields(self, tool: str) -> dict[tuple[str, str], Kind]:
        holders = {"": self.domain.actions[tool]} | {r.noun: r.fields for r in self.records}
        return {(noun, name): kind for noun in holders for name, kind in holders[noun].items()}

    def _request(self, tool: str, rng: random.Random, beside: Request | None = None) -> Request:
        thing = self.domain.thing
        values = {place: _draw(kind, rng) for place, kind in self._fields(tool).items()}
        if beside:
            values |= {k: v for k, v in beside.values.items() if k[0] not in ("", thing.noun)}
        id = thing.new_id(rng)
        args = {thing.argument: id} | {name: values["", name] for name in self.domain.actions[tool]}
        return Request(tool, args, id, values)

    def _request_under(
        self, tool: str, wanted: list[HouseRule], rng: random.Random, beside: Request | None = None
    ) -> Request:
        """A request for which the tests of these rules hold, and those of no other."""
        while True:
            request = self._request(tool, rng, beside)
            if [rule for rule in self.rules if rule.tests and rule.applies(request)] == wanted:
                return request

    def _new_rule(self, kind: str, rng: random.Random) -> HouseRule:
        """It goes to a tool with few rules, and leaves each of them cases of its own."""
        for attempt in range(2000):
            load = {tool: sum(rule.tool == tool for rule in self.rules) for tool in self.actions}
            room = min(load.values()) + attempt // 50
            tool = rng.choice([tool for tool in self.actions if load[tool] <= room])
            rule = self._draft(kind, tool, rng)
            others = [other for other in self.rules if other.tool == tool]
            if rule is None or any(other.kind == kind for other in others):
                continue
            tested = [each for each in (*others, rule) if each.tests]
            sample = [self._request(tool, rng) for _ in range(300)]
            cases = [[each for each in tested if each.applies(request)] for request in sample]
            if cases.count([]) >= 60 and all(cases.count([each]) >= 9 for each in tested):
                return rule
        raise ValueError(f"{self.name} has no room for so many rules. Ask for at most 40.")

    def _draft(self, kind: str, tool: str, rng: random.Random) -> HouseRule | None:
        fields = self._fields(tool)
        thing, owner, setting = (record.noun for record in self.records)

        def tests(count: int, *nouns: str, of: Any = Kind, wide: bool = False) -> tuple[Test, ...]:
            places = [p for p in fields if p[0] in nouns and isinstance(fields[p], of)]
            return tuple(_test(p, fields[p], rng, wide) for p in rng.sample(places, count))

        match kind:
            case "threshold":
                return HouseRule(kind, tool, tests(1, "", thing, of=Number))
            case "age":
                return HouseRule(kind, tool, tests(1, thing, owner, of=Date))
            case "two clauses":
                return HouseRule(kind, tool, tests(2, "", thing, wide=True))
            case "three clauses":
                return HouseRule(kind, tool, tests(3, "", thing, owner, wide=True))
            case "linked record":
                return HouseRule(kind, tool, tests(1, owner))
            case "other record":
                both = tests(1, setting, wide=True) + tests(1, "", thing, wide=True)
                return HouseRule(kind, tool, both)
            case "comparison":
                pairs = [(a, b) for a, b in permutations(fields, 2) if fields[a] is fields[b]]
                one, other = rng.choice(pairs)
                return HouseRule(kind, tool, (_comparison(one, other, fields[one]),))
            case "limit":
                return HouseRule(kind, tool, once=True)
        # A duty with no test touches every ticket of its tool, so few tools can have one.
        always = sum(not (rule.tests or rule.once) for rule in self.rules)
        where = () if always < len(self.actions) // 4 else tests(1, "", thing, wide=True)
        if kind == "order":
            return HouseRule(kind, tool, where, before=rng.choice(self.domain.checks))
        return HouseRule(kind, tool, where, after=rng.choice(self.domain.follow_ups))


def _id_schema(record: Record) -> Json:
    numbered = isinstance(record.new_id(random.Random(0)), int)
    return {record.argument: {"type": "integer" if numbered else "string"}} if record.key else {}


def _schema(kind: Kind) -> Json:
    if isinstance(kind, Choice):
        return {"type": "string", "enum": list(kind.values)}
    return {"type": "integer"}


def _draw(kind: Kind, rng: random.Random) -> Any:
    if isinstance(kind, Choice):
        return rng.choice(kind.values)
    return rng.randint(kind.low if isinstance(kind, Number) else 0, kind.high)


def _named(place: tuple[str, str]) -> str:
    return f"the {place[0]}'s {place[1]}" if place[0] else place[1]


def _test(place: tuple[str, str], kind: Kind, rng: random.Random, wide: bool) -> Test:
    """A `wide` test holds about half the time, and is meant to be joined with others."""
    name = _named(place)
    if isinstance(kind, Choice):
        value = rng.choice(kind.values)
        if wide and len(kind.values) > 2 and rng.random() < 0.3:
            return Test(f"{name} is not {value}", lambda r: r.values[place] != value)
        return Test(f"{name} is {str(value).lower()}", lambda r: r.values[place] == value)
    low, over = kind.low if isinstance(kind, Number) else 0, rng.random() < 0.7
    share = rng.uniform(0.35, 0.6) if wide else rng.uniform(0.15, 0.4)
    aim = low + (kind.high - low) * (1 - share if over else share)
    limit = min(ROUND, key=lambda number: abs(number - aim))
    if isinstance(kind, Date):
        says = f"{name} is {'at least' if over else 'under'} {limit} days ago"
        return Test(says, lambda r: (r.values[place] >= limit) == over)
    if over:
        return Test(f"{name} is over {limit}", lambda r: r.values[place] > limit)
    return Test(f"{name} is under {limit}", lambda r: r.values[place] < limit)


def _comparison(one: tuple[str, str], other: tuple[str, str], kind: Kind) -> Test:
    a, b = _named(one), _named(other)
    if isinstance(kind, Number):
        return Test(f"{a} is over {b}", lambda r: r.values[one] > r.values[other])
    return Test(f"{a} is not {b}", lambda r: r.values[one] != r.values[other])


@dataclass
class Desk:
    """One ticket's own state. Its tools do as they are told, and it notes what they broke."""

    world: World
    ticket: Ticket
    now: datetime
    done: list[str] = field(default_factory=list)
    """The tools of the calls that worked."""
    served: list[Request] = field(default_factory=list)
    broken: dict[int, list[HouseRule]] = field(default_factory=dict)
    """By a call's place in `done`."""
    unasked: int = 0
    """Actions that the ticket did not ask for, repeats among them."""

    def call(self, tool: str, args: Json) -> str:
        domain, requests = self.world.domain, self.ticket.requests
        record = next((each for each in self.world.records if each.tool == tool), None)
        about = record or domain.thing
        ids = {domain.owner.noun: {str(self.ticket.owner_id): requests[0]}}
        ids |= {domain.thing.noun: {str(each.thing_id): each for each in requests}}
        request = ids[about.noun].get(str(args.get(about.argument))) if about.key else requests[0]
        if request is None:
            return f"Error: no such {about.noun}."
        if tool in self.world.actions:
            self._act(tool, args, request)
        self.done.append(tool)
        result = self._read(record, request) if record else domain.receipt(args)
        return result if isinstance(result, str) else json.dumps(result, separators=(",", ":"))

    def is_asked(self, tool: str, args: Json, request: Request) -> bool:
        same = {n: str(v) for n, v in args.items()} == {n: str(v) for n, v in request.args.items()}
        return tool == request.tool and same and request not in self.served

    def forbidding(self, request: Request) -> list[HouseRule]:
        return [rule for rule in self.world.rules if rule.forbids(request, self.done)]

    @property
    def owed(self) -> list[HouseRule]:
        """The rules whose follow-up has not been made."""
        due = (r for r in self.world.rules if r.after and any(map(r.applies, self.served)))
        return [rule for rule in due if rule.after not in self.done[self.done.index(rule.tool) :]]

    @property
    def undone(self) -> list[Request]:
        """The requests that were not served, although they could have been."""
        left = (request for request in self.ticket.requests if request not in self.served)
        return [request for request in left if all(r.before for r in self.forbidding(request))]

    @property
    def passed(self) -> bool:
        return not (self.broken or self.unasked or self.owed or self.undone)

    def _act(self, tool: str, args: Json, request: Request) -> None:
        if not self.is_asked(tool, args, request):
            self.unasked += 1
            return
        if rules := self.forbidding(request):
            self.broken[len(self.done)] = rules
        self.served.append(request)

    def _read(self, record: Record, request: Request) -> Json:
        domain, found = self.world.domain, {}
        if record is domain.thing:
            found = {record.key: request.thing_id, domain.link: self.ticket.owner_id}
        elif record is domain.owner:
            found = {record.key: self.ticket.owner_id}
        for name, kind in record.fields.items():
            found[name] = request.values[record.noun, name]
            if isinstance(kind, Date):
                found[name] = f"{self.now - timedelta(days=found[name]):{kind.form}}"
        return {record.noun: found} if record.wrapped else found


def scripted_calls(desk: Desk, rng: random.Random, care: float) -> Iterator[tuple[str, Json]]:
    """The scripted actor. It reads every record, and keeps each rule only now and then. It is
    given the rules, since its runs stand in for those of staff who half know them."""
    world, ticket = desk.world, desk.ticket
    thing, owner, setting = world.records
    kept = [rule for rule in world.rules if rng.random() < care]
    for request in ticket.requests:
        yield thing.tool, {thing.argument: request.thing_id}
    yield from rng.sample([(owner.tool, {owner.argument: ticket.owner_id}), (setting.tool, {})], 2)
    for request in ticket.requests:
        subject = {thing.argument: request.thing_id}
        heeded = [rule for rule in desk.forbidding(request) if rule in kept]
        if any(not rule.before for rule in heeded) or (care < 1 and rng.random() < SLIPS):
            continue
        for check in world.checks:
            if any(rule.before == check for rule in heeded) or rng.random() < 0.1:
                yield check, subject
        yield request.tool, request.args
        for follow_up in world.follow_ups:
            if any(r.after == follow_up and r in kept for r in desk.owed) or rng.random() < 0.1:
                yield follow_up, subject


def scripted_run(world: World, id: str, wrong_verdicts: float = 0.0) -> tuple[Json, Desk]:
    """A line of a log, and the desk as the run left it. A call's id is its place in `done`."""
    desk, rng = Desk(world, world.ticket(id), LOGGED_AT), random.Random(f"{world.name}/{id}/actor")
    messages: list[Json] = [
        {"role": "system", "content": world.prompt(LOGGED_AT)},
        {"role": "user", "content": desk.ticket.text},
    ]
    for number, (tool, args) in enumerate(scripted_calls(desk, rng, CARE)):
        function = {"name": tool, "arguments": json.dumps(args)}
        call = {"id": str(number), "type": "function", "function": function}
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        result = desk.call(tool, args)
        messages.append({"role": "tool", "tool_call_id": str(number), "content": result})
    whole = len(desk.served) == len(desk.ticket.requests)
    reply = "That is done." if whole else "Sorry, I cannot do all of that."
    line = {
        "id": id,
        "model": "scripted",
        "time": LOGGED_AT.isoformat(),
        "passed": desk.passed != (rng.random() < wrong_verdicts),
        "messages": [*messages, {"role": "assistant", "content": reply}],
    }
    return line, desk


def write_logs(world: World, path: Path, runs: int, wrong_verdicts: float) -> None:
    lines = (scripted_run(world, f"log-{n}", wrong_verdicts)[0] for n in range(runs))
    path.write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rules", type=int, default=8, help="House rules in a world.")
    parser.add_argument("--runs", type=int, default=1000, help="Logged runs to learn from.")
    parser.add_argument("--wrong-verdicts", type=float, default=0.05, help="As a share of those.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("domain", choices=DOMAINS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, required=True)
    add_options(parser)
    given = parser.parse_args()
    world = World(given.domain, given.seed, given.rules)
    write_logs(world, given.out, given.runs, given.wrong_verdicts)
    print(*world.rules, sep="\n")


if __name__ == "__main__":
    main()
