"""The tables of recorded conversations, format 2. docs/conversations.md describes them."""

import sqlalchemy as sa

FORMAT = 2
FILE = "conversations.sqlite3"

metadata = sa.MetaData()
_Serial = sa.BigInteger().with_variant(sa.Integer, "sqlite")

settings = sa.Table(
    "mpr_turn_settings",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("value", sa.Text, nullable=False),
)

# In every table, `space` is the key of a namespace.
namespaces = sa.Table(
    "mpr_turn_namespaces",
    metadata,
    sa.Column("space", sa.Text, primary_key=True),
    sa.Column("name", sa.Text, nullable=False),
)

turns = sa.Table(
    "mpr_turns",
    metadata,
    sa.Column("seq", _Serial, primary_key=True),
    sa.Column("space", sa.Text, nullable=False),
    sa.Column("id", sa.Text, nullable=False),
    sa.Column("time", sa.Text, nullable=False),
    sa.Column("task", sa.Text, nullable=False),
    sa.Column("thread", sa.Text, comment="A digest of the host's thread id."),
    sa.Column("previous", sa.BigInteger, comment="The turn whose events come before these."),
    sa.Column("branch", sa.Text, nullable=False, comment="Its first turn's id. A retry forks."),
    sa.Column("start", sa.Integer, nullable=False, comment="How many events come before these."),
    sa.Column("size", sa.Integer, nullable=False, comment="How many there are with these."),
    sa.Column("digest", sa.Text, nullable=False, comment="Of all those events."),
    sa.Column("tools_digest", sa.Text, nullable=False),
    sa.Column("masks", sa.Text, nullable=False, comment="Of the thread's secrets so far."),
    sa.Column("standing", sa.Text, nullable=False, comment="Or `covered` by a later verdict."),
    sa.Column("held", sa.Integer, nullable=False),
    sa.Column("calls", sa.Integer, nullable=False),
    sa.Column("rules", sa.Text, nullable=False, comment="Their ids, between spaces."),
    sa.Column("shadow", sa.Text, nullable=False, comment="Those that would have held a call."),
    sa.Column("request", sa.Text, nullable=False, comment="How the thread's first one begins."),
    sa.Column("verdict", sa.Text, nullable=False, comment="JSON: a `Judgement`, or {}."),
    sa.Column("learned", sa.Text, nullable=False, comment="JSON: what each verdict taught."),
    sa.Column("body", sa.Text, nullable=False, comment="JSON: a Conversation of the new events."),
    sa.Column("words", sa.Text, nullable=False, comment="What a search reads."),
    sa.Index("mpr_turns_id", "id", "space", unique=True),
    sa.Index("mpr_turns_time", "time"),
    sa.Index("mpr_turns_space", "space", "seq"),
    sa.Index("mpr_turns_branch", "space", "branch", "seq", "standing", "calls"),
    sa.Index("mpr_turns_digest", "digest", "seq"),
    sa.Index("mpr_turns_thread", "thread", "seq"),
    sqlite_autoincrement=True,
)

# A row for each tool that a turn called, and one named "" for every turn. With it, finding the
# newest failures that called one tool costs the same in any history.
uses = sa.Table(
    "mpr_turn_uses",
    metadata,
    sa.Column("turn", sa.ForeignKey(turns.c.seq, ondelete="CASCADE"), primary_key=True),
    sa.Column("tool", sa.Text, primary_key=True),
    sa.Column("space", sa.Text, nullable=False),
    sa.Column("standing", sa.Text, nullable=False),
    sa.Index("mpr_turn_uses_tool", "space", "tool", "standing", "turn"),
)

# The calls that were allowed, for the other requests that run on their thread at the same time.
calls = sa.Table(
    "mpr_turn_calls",
    metadata,
    sa.Column("seq", _Serial, primary_key=True),
    sa.Column("space", sa.Text, nullable=False),
    sa.Column("thread", sa.Text, nullable=False),
    sa.Column("run", sa.Text, nullable=False),
    sa.Column("call", sa.Text, nullable=False),
    sa.Column("time", sa.Text, nullable=False),
    sa.Column("ended", sa.Double, comment="When its turn was saved, in epoch seconds."),
    sa.Column("body", sa.Text, nullable=False),
    sa.Index("mpr_turn_calls_call", "space", "run", "call", unique=True),
    sa.Index("mpr_turn_calls_thread", "space", "thread"),
    sqlite_autoincrement=True,
)

log_verdicts = sa.Table(
    "mpr_log_verdicts",
    metadata,
    sa.Column("space", sa.Text, primary_key=True),
    sa.Column("conversation", sa.Text, primary_key=True, comment="As JSON."),
    sa.Column("request", sa.Text, primary_key=True, comment="A digest: logs may share ids."),
    sa.Column("at", sa.Text, primary_key=True),
    sa.Column("body", sa.Text, nullable=False),
)

# Folders that quote conversations, such as a learning run's.
attached = sa.Table(
    "mpr_turn_folders",
    metadata,
    sa.Column("space", sa.Text, primary_key=True),
    sa.Column("host", sa.Text, primary_key=True),
    sa.Column("path", sa.Text, primary_key=True),
    sa.Column("time", sa.Text, nullable=False),
)
