"""A run's totals, from its event log alone."""

from typing import cast

from pydantic import BaseModel, Field

from mpr.records import Usage, add_usage
from mpr.runs.folder import Row, Run


class Summary(BaseModel):
    """Counts for the whole run, resumed parts included."""

    run: str = Field(description="The run's folder.")
    label: str = Field(description="Which tasks these were, such as a split.")
    actor: str
    tasks: int
    episodes: int = Field(description="Finished attempts. Trials are counted apart.")
    won: int = Field(description="Tasks solved, at any attempt.")
    won_first: int = Field(description="Tasks solved at the first attempt.")
    errors: int = Field(description="Episodes that an error ended, and that have no result yet.")
    steps: int = Field(description="Steps of the attempts.")
    forced_steps: int = Field(description="Those at which the guard left no choice.")
    trial_episodes: int
    environment_steps: int = Field(description="Attempts, trials and replays together.")
    model_calls: int
    usage: dict[str, Usage] = Field(description="By role.")
    rules: int = Field(description="Advisory and enforced rules at the end.")
    enforced: int
    rejected_proposals: int
    complete: bool
    stop: str = Field(description="Why it is incomplete.")


def summarize(run: Run) -> Summary:
    # Episodes that broke off and were played again cost tokens and steps all the same.
    paid = [cast(Row, event) for event in run.events if event["type"] == "episode"]
    usage: dict[str, Usage] = {}
    for row in paid:
        for role, spent in row["usage"].items():
            usage[role] = add_usage(usage.get(role, add_usage()), spent)
    rows = list(run.rows.values())
    attempts = [row for row in rows if row["kind"] == "attempt" and row["outcome"] != "error"]
    wins = [row for row in attempts if row["outcome"] == "won"]
    rules = [rule for rule in run.rules().values() if rule.active]
    commits = run.commits.values()
    end = run.events[-1] if run.events and run.events[-1]["type"] == "end" else None
    # Only episodes that are not replay-safe are announced. One that never ended met a crash.
    crashed = {e["id"] for e in run.events if end and e["type"] == "began"} - run.rows.keys()
    return Summary(
        run=str(run.path),
        label=run.header["identity"].get("label", ""),
        actor=run.header["identity"].get("actor", ""),
        tasks=len(run.header["tasks"]) or len({row["task"] for row in rows}),
        episodes=len(attempts),
        won=len({row["task"] for row in wins}),
        won_first=len({row["task"] for row in wins if row["attempt"] == 1}),
        errors=sum(row["outcome"] == "error" for row in rows) + len(crashed),
        steps=sum(row["steps"] for row in attempts),
        forced_steps=sum(row["forced"] for row in attempts),
        trial_episodes=sum(row["kind"] == "trial" for row in rows),
        environment_steps=sum(row["steps"] for row in paid)
        + sum(commit.get("replay_steps", 0) for commit in commits),
        model_calls=sum(spent["calls"] for spent in usage.values()),
        usage=usage,
        rules=len(rules),
        enforced=sum(rule.status == "enforced" for rule in rules),
        rejected_proposals=sum(d["verdict"] == "rejected" for c in commits for d in c["decisions"]),
        complete=end is not None and not end["stop"],
        stop=end["stop"] if end else "It is still running, or was interrupted.",
    )
