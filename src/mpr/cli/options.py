"""Flags that several commands share. None means: take it from MPR_* or mpr.toml, or its default."""

from pathlib import Path
from typing import Annotated

from typer import Option

Model = Annotated[
    str | None, Option(help="For every role: provider:name, local, local:REPO|GGUF or lexical.")
]
ActorModel = Annotated[str | None, Option(help="Overrides --model for the actor.")]
BaseUrl = Annotated[str | None, Option(help="An OpenAI-compatible server.")]
Timeout = Annotated[float | None, Option(help="Seconds to wait for one reply.")]
Memory = Annotated[str | None, Option(help="The rule memory: a folder, or a Chroma server's URL.")]
Namespace = Annotated[str | None, Option(help="The part of the memory to use.")]
Conversations = Annotated[
    str | None,
    Option(help="Recorded turns: a folder or a postgresql:// URL. Default: beside the memory."),
]
Env = Annotated[
    str | None,
    Option(help="alfworld, practice, package.module:factory, or a CSV or JSON Lines file."),
]
Data = Annotated[Path | None, Option(help="ALFWorld's games. Default: $ALFWORLD_DATA.")]
Split = Annotated[
    str | None, Option(help="Default: valid_train for training, valid_unseen for evaluation.")
]
Tasks = Annotated[int | None, Option(help="Play this many, sampled by --seed across task types.")]
Skip = Annotated[int, Option(min=0, help="Leave out the tasks that --tasks N would choose.")]
Task = Annotated[str | None, Option(help="Only tasks whose id contains this.")]
MaxSteps = Annotated[int | None, Option(help="Reaching this many steps is a loss. Default: 50.")]
Preset = Annotated[str | None, Option(help="paper: the paper's loop, and nothing else.")]
Guidance = Annotated[bool | None, Option(help="Recall rules into the prompt.")]
Plans = Annotated[
    int | None, Option(help="Recall this many winning plans as examples; training keeps them.")
]
Guard = Annotated[bool | None, Option(help="Check each action, against constraints too.")]
ShowActions = Annotated[bool | None, Option(help="List the allowed actions in the prompt.")]
Constrain = Annotated[bool | None, Option(help="Constrain decoding to the allowed actions.")]
TrustRules = Annotated[
    bool, Option("--trust-rules", help="Enforce prefer rules that another actor earned.")
]
MaxTokens = Annotated[int | None, Option(help="Stop cleanly after this many tokens.")]
MaxCost = Annotated[float | None, Option(help="Stop cleanly at this cost. Needs prices.")]
Seed = Annotated[int | None, Option(help="For the choice of tasks, and for sampling.")]
Workers = Annotated[int | None, Option(help="Episodes in flight. Default: 1.")]
ReplyCache = Annotated[Path | None, Option(help="Keep replies here, so that a repeat is free.")]
Ray = Annotated[str | None, Option(help="Play the episodes on the Ray cluster at this address.")]
Out = Annotated[Path | None, Option(help="The run folder. Naming it again resumes.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Verdicts = Annotated[Path | None, Option(help="A CSV file with the columns id and passed.")]
Score = Annotated[
    str | None, Option(help="The feedback score that says what passed: NAME or 'NAME>=0.7'.")
]
