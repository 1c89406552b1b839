#!/bin/sh
# Builds a wheel from the committed tree, installs it with no extras and no compiler, and runs the
# README's snippet, the examples and Studio's graphs against it. Needs git and uv.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH
export ANONYMIZED_TELEMETRY=False HF_HUB_DISABLE_TELEMETRY=1 LANGSMITH_TRACING=false

git clone --quiet "$root" source
uv build --quiet --wheel --out-dir dist source
uv venv --quiet --python '>=3.11,<3.14' venv
uv pip install --quiet --python venv/bin/python --only-binary :all: dist/*.whl
mkdir project
venv/bin/python source/tests/support/middleware_snippet.py project
venv/bin/mpr rules list --memory project/rules

# An image from `langgraph build` has no extras either.
cd project
../venv/bin/python - ../source/langgraph.json <<'PYTHON'
import asyncio, json, pathlib, pkgutil, sys


async def main():
    named = json.loads(pathlib.Path(sys.argv[1]).read_text())["graphs"]
    graphs = {name: await pkgutil.resolve_name(path)() for name, path in named.items()}
    result = await graphs["agent"].ainvoke({})
    assert result["outcome"] in ("won", "lost"), result


asyncio.run(main())
PYTHON

# The examples' own tests, with no source beside them. One example needs the OpenAI Agents SDK.
cd ../source
rm -rf src graphs memory nodes
uv pip install --quiet --python ../venv/bin/python --only-binary :all: \
    hypothesis openai-agents pytest pytest-timeout pytest-xdist
../venv/bin/pytest -n0 -q tests/test_examples.py tests/test_write_code.py -k "not benchmark"
