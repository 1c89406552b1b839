"""A reader who follows one page from top to bottom, in the working directory."""

import contextlib
import doctest
import io
import json
import re
import tomllib
from pathlib import Path

from mpr import QuestionFile
from mpr.config import load_config
from mpr.conversations.readers import read_schemas, read_verdicts
from mpr.experiments.protocol import read_protocol
from mpr.memory.rules.vocabulary import check_rule
from mpr.memory.store.packs import read_pack
from mpr.rule import Rule

from .shell import Shell, commands, parse_for_mpr


class Reader:
    def __init__(self):
        self.shell = Shell()
        self.names = {"__name__": "reader"}
        self.printed = None
        """By the last block, or None if none of it ran."""

    def follow(self, block):
        printed, self.printed = self.printed, None
        match block.language, block.label:
            case "python", _:
                self._python(block.text)
            case "sh" | "", "":
                self.printed = self._script(block.text)
            case "console", "":
                self._session(block.text)
            case "text", "output":
                assert printed is not None, "the block before this output did not run"
                _compare(block.text, printed)
            case ("text", "diagram") | ("mermaid", ""):
                pass
            case "cel", "":
                for line in block.text.splitlines():
                    check_rule(Rule(text="An example.", effect="forbid", when=line))
            case "yaml" | "toml" | "csv" | "json" as language, name:
                path = Path(name or f"unnamed.{language}")
                path.write_text(block.text, encoding="utf-8")
                LOADERS[language](path)
            case _:
                raise AssertionError("nothing covers such a block. See docs/architecture.md")

    def _python(self, source):
        with contextlib.redirect_stdout(io.StringIO()) as out:
            exec(source, self.names)
        self.printed = out.getvalue()

    def _script(self, script):
        ran = [out for words in commands(script) if (out := self.shell.run(words)) is not None]
        return "".join(ran) if ran else None

    def _session(self, text):
        before, *parts = re.split(r"^\$ ((?:.*\\\n)*.*)\n", text, flags=re.M)
        assert not before, "a console block begins with `$ `"
        for script, shown in zip(parts[::2], parts[1::2], strict=True):
            if (printed := self._script(script)) is not None:
                _compare(shown, printed)


def _compare(shown, printed):
    """`...` stands for any text, and all white space is alike."""
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.OutputChecker().check_output(shown, printed, flags), f"it printed:\n{printed}"


def _load_yaml(path):
    text = path.read_text(encoding="utf-8")
    if not re.search(r"^rules:", text, re.M):
        path.write_text("format: 2\nrules:\n- " + text.replace("\n", "\n  "), encoding="utf-8")
    read_pack(path).check(None)


def _load_toml(path):
    if tomllib.loads(path.read_text(encoding="utf-8")).keys() & {"methods", "arms", "seeds"}:
        read_protocol(str(path))
    else:
        config = load_config(path=path)
        for each in (config, *map(config.profile, config.profiles)):
            each.role("actor")


def _load_csv(path):
    if "question" in path.read_text(encoding="utf-8").partition("\n")[0]:
        assert QuestionFile(path).tasks()
    else:
        assert read_verdicts(path)


def _load_json(path):
    """Tools' schemas, or an MCP client's settings for the proxy."""
    value = json.loads(path.read_text(encoding="utf-8"))
    if isinstance(value, list):
        read_schemas(path)
    elif value.get("command") == "mpr":
        parse_for_mpr(value["args"])


LOADERS = {"yaml": _load_yaml, "toml": _load_toml, "csv": _load_csv, "json": _load_json}
