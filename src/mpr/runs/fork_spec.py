"""The environment and the actor that a recorded episode was played with.

A run folder may come from someone else. What only the folder names, and could run code or spend
a key, is listed in `unvouched`, and is used only once the user has agreed to it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from mpr.config import Config, ModelConfig, load_config
from mpr.environments.loading import EnvironmentSpec
from mpr.errors import InputError
from mpr.models.spec import IN_PROCESS
from mpr.records import Json
from mpr.runs.folder import Run
from mpr.text import one_line

BUILT_IN = (None, "alfworld", "practice")
SAMPLING = ("temperature", "max_reply_tokens")


@dataclass(frozen=True)
class ForkSpec:
    environment: EnvironmentSpec
    actor: ModelConfig
    config: Config
    unvouched: list[str]
    """What a fork would do on the folder's word alone, as the end of "This will ..."."""


def fork_spec_of(run: Run, flags: Mapping[str, Any]) -> ForkSpec:
    """`flags` are settings, such as `model` and `env`. Nothing is imported, loaded or called."""
    config, source = load_config(flags), run.header["source"]
    try:
        environment, doubts = _environment(run, config, flags)
        actor, more = _actor((source.get("models") or {}).get("actor") or {}, config, flags)
    except ValidationError as error:
        raise InputError(
            f"{run.path} describes its environment or model in a way that this release cannot "
            f"read ({error.errors()[0]['msg']}). Upgrade meta-policy-reflexion."
        ) from error
    return ForkSpec(environment, actor, config, [one_line(each, 300) for each in doubts + more])


def _environment(
    run: Run, config: Config, flags: Mapping[str, Any]
) -> tuple[EnvironmentSpec, list[str]]:
    recorded = run.header["source"].get("environment")
    if not recorded and not flags.get("env"):
        raise InputError(
            f"{run.path} does not say how to rebuild its environment, since that was a Python "
            "object or your own agent's tools. If it is replay-safe, name it: "
            "mpr fork ... --env package.module:factory."
        )
    spec = EnvironmentSpec.model_validate(recorded or {})
    if spec.env is None and str(run.header["identity"].get("label")).startswith("practice"):
        # Left open, it would mean the real games on a machine that has them.
        spec = spec.model_copy(update={"env": "practice"})
    data = config.data and config.data.absolute()
    named = {"env": config.env, "data": data}
    spec = spec.model_copy(update={key: named[key] for key in named if flags.get(key)})
    doubts = []
    if spec.env not in (*BUILT_IN, config.env):
        doubts.append(f"load and run the environment {spec.env} (--env)")
    # Game files hold templates that the engine evaluates.
    if spec.data not in (None, data) and spec.env != "practice":
        doubts.append(f"load the games in {spec.data} (--data)")
    return spec, doubts


def _actor(
    recorded: Json, config: Config, flags: Mapping[str, Any]
) -> tuple[ModelConfig, list[str]]:
    own, name = config.role("actor"), recorded.get("model")
    if own and flags.get("model") and own.model != name:
        return own, []
    if not name:
        raise InputError("The run's actor was a Python object. Name one to play on: --model M.")
    vouched = name in IN_PROCESS or (own is not None and own.model == name)
    # The address and the key's variable come from the user's settings, never from the folder.
    actor = load_config({**flags, "actor_model": name}).role("actor")
    assert actor is not None
    sampling = {key: recorded[key] for key in SAMPLING if key in recorded}
    given = {key: getattr(actor, key) for key in actor.model_fields_set}
    doubts = [] if vouched else [f"call the model {name}, with your key if it needs one (--model)"]
    return ModelConfig(**given | sampling), doubts
