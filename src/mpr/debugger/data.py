"""The views as JSON, for `mpr show --json`. Records keep the form that they have on disk."""

from collections.abc import Sequence

from mpr.debugger.episode_view import EpisodeView
from mpr.debugger.rule_view import RuleView
from mpr.debugger.run_view import RunView
from mpr.records import Json
from mpr.runs.folder import Row


def run_json(view: RunView, rows: Sequence[Row]) -> Json:
    listed = [{key: value for key, value in row.items() if key != "type"} for row in rows]
    return view.summary.model_dump() | {"parent": view.run.header.get("parent"), "rows": listed}


def episode_json(view: EpisodeView, step: int | None, prompts: bool) -> Json:
    pages = range(1, view.end + 1) if step is None else [view.check(step)]
    result: Json = {**view.episode, "decisions": view.decisions}
    result["steps"] = [{"step": n, **view.steps[n - 1]} for n in pages if n <= len(view.steps)]
    result |= {"blocked": [each._asdict() for each in view.blocks], "why": view.finding}
    if prompts:
        result["prompts"] = [
            {"step": page, "role": call["role"], "messages": messages, "reply": call["reply"]}
            for page in pages
            for call, messages in view.calls(page)
        ]
    return result


def rules_json(view: RunView) -> Json:
    return {"rules": [_rule(each) for each in view.rules.values()]}


def rule_json(view: RunView, rule: RuleView) -> Json:
    return _rule(rule) | {
        "confidence_over_time": rule.confidence,
        "revisions": [each.model_dump(mode="json") for each, _ in rule.revisions.values()],
        "uses": [use._asdict() for use in view.uses().get(rule.rule.id, [])],
    }


def _rule(view: RuleView) -> Json:
    wins, losses = view.record[-1]
    standing = {"wins": wins, "losses": losses, "confidence": view.confidence[-1]}
    return view.rule.model_dump(mode="json") | standing
