"""The manual's shell commands: run in this process where they can be, and otherwise parsed."""

import argparse
import re
import runpy
import shlex
import sys
import tomllib
from pathlib import Path
from unittest.mock import patch

import pytest
import typer
from places import ROOT
from typer.testing import CliRunner

from mpr.cli import app

ONLY_PARSED = {"demo", "train", "eval", "experiment", "why", "fork", "live", "debug", "data"}
"""They play episodes, download games or wait for a person."""
OTHER_PROGRAMS = {"cd", "chroma", "export", "git", "langgraph", "ollama", "pytest", "ray", "vllm"}
PLACEHOLDER = re.compile(r"[A-Z][A-Z_]+(\W.*)?|\$.*|r?(?=.*\d)(?=.*[a-f])[0-9a-f]{4,8}")
"""`RUN`, `$DATA`, or an id, which stands for the reader's own unless the page has printed it."""
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def commands(script):
    for line in script.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        while "&&" in words:
            yield words[: words.index("&&")]
            words = words[words.index("&&") + 1 :]
        if words:
            yield words


class Shell:
    def __init__(self):
        self.printed = ""
        self.only_parsed = []
        self.unmade = set()
        """The folders that commands which were only parsed would have written."""

    def run(self, words):
        """What the command printed, or None if it was only parsed."""
        for word in words:
            if re.fullmatch(r"(examples|benchmarks|tests)/[\w./-]*", word):
                assert (ROOT / word).exists(), f"{word} does not exist"
        match words:
            case [variable, *rest] if re.match(r"[A-Z_]+=", variable) and rest:
                return self.run(rest)
            case ["uv", "run", "--extra" | "--group" as flag, name, *rest]:
                assert flag == "--group" or name in EXTRAS, f"there is no extra {name}"
                return self.run(["uv", "run", *rest])
            case ["uv", "run", *rest]:
                return self.run(rest)
            case ["pip", "install", *names]:
                named = re.findall(r"\w+", " ".join(re.findall(r"\.\[(.*?)]", " ".join(names))))
                assert set(named) <= set(EXTRAS), f"not all of {named} are extras"
            case ["mpr", *args]:
                return self._mpr(args)
            case ["python", script, *args]:
                _parse_for_script(ROOT / script, args)
            case [program, *_]:
                assert program in OTHER_PROGRAMS, f"nothing checks the program `{program}`"
        return None

    def _mpr(self, args):
        given = parse_for_mpr(args)
        if self._out_of_reach(args, given):
            self.only_parsed.append(args)
            self.unmade |= {str(given[name]) for name in ("out", "memory") if _absent(given, name)}
            return None
        result = CliRunner().invoke(app, args, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        self.printed += result.stdout
        return result.stdout

    def _out_of_reach(self, args, given):
        makes_a_memory = args[0] == "learn" or args[:2] in (["rules", "add"], ["rules", "import"])
        return (
            args[0] in ONLY_PARSED
            or (given.get("model") and not given.get("dry_run"))
            or any("://" in word for word in args)
            or any(PLACEHOLDER.fullmatch(word) and word not in self.printed for word in args)
            or (not makes_a_memory and any(map(self._is_unmade, args)))
        )

    def _is_unmade(self, word):
        return any(map(Path(word).is_relative_to, self.unmade)) and not Path(word).exists()


def _absent(given, name):
    return given.get(name) and not Path(given[name]).exists()


def parse_for_mpr(args):
    command, args = typer.main.get_command(app), list(args)
    while hasattr(command, "commands"):
        assert args[0] in command.commands, f"there is no command `{args[0]}`"
        command = command.commands[args.pop(0)]
    return command.make_context(command.name, args).params


class _Parsed(BaseException):
    pass


def _parse_for_script(script, args):
    """Start the script, and stop it as soon as its own parser has accepted the arguments."""
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(*given):
        parse(*given)
        raise _Parsed

    parses = re.search(r"parse_args\(|measuring\.main\(|import .*\bmain\b", script.read_text())
    assert parses, f"{script.name} has no argument parser at which to stop it"
    with (
        patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop),
        patch.object(sys, "argv", [str(script), *args]),
        patch.object(sys, "path", [str(script.parent), *sys.path]),
        pytest.raises(_Parsed),
    ):
        runpy.run_path(str(script), run_name="__main__")
