"""What a program written against the manual may use. To take from the sample is an upgrade step."""

import inspect
import json
import pkgutil

import pytest
import typer.main
from places import ROOT

from mpr.cli import app
from mpr.config import load_config
from mpr.studio import Studio

RELEASED = json.loads((ROOT / "tests/samples/surface.json").read_text())


def parameters(name):
    found = inspect.signature(pkgutil.resolve_name(name)).parameters.values()
    return [[each.name, each.kind.name, each.default is each.empty] for each in found]


def commands(command, name="mpr"):
    yield name, [word for each in command.params for word in (*each.opts, *each.secondary_opts)]
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{name} {word}")


def shape(graph):
    schemas = {
        "input": graph.get_input_jsonschema(),
        "output": graph.get_output_jsonschema(),
        "context": graph.get_context_jsonschema(),
    }
    fields = {name: list(schema["properties"]) for name, schema in schemas.items()}
    return {"nodes": list(graph.nodes), **fields}


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_documented_name_imports(name):
    assert pkgutil.resolve_name(name) is not None


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_a_released_call_still_binds(name):
    before, now = RELEASED["signatures"][name], parameters(name)
    positional = [each[0] for each in before if each[1] == "POSITIONAL_OR_KEYWORD"]
    assert [each[0] for each in now[: len(positional)]] == positional
    assert {each[0] for each in before} <= {each[0] for each in now}
    assert {each[0] for each in now if each[2]} <= {each[0] for each in before if each[2]}


def test_each_command_keeps_its_flags():
    now = dict(commands(typer.main.get_command(app)))
    for name, flags in RELEASED["commands"].items():
        assert set(flags) <= set(now[name]), name


@pytest.mark.parametrize("name", RELEASED["graphs"])
def test_a_graph_keeps_its_nodes_inputs_and_outputs(name):
    assert json.loads((ROOT / "langgraph.json").read_text())["graphs"][name] == f"mpr.studio:{name}"
    now = shape(getattr(Studio(load_config()), name))
    for part, names in RELEASED["graphs"][name].items():
        assert set(names) <= set(now[part]), part
