"""The manual's snippets, each in a process of its own, with the real embedder."""

import pytest
from middleware_snippet import ADVICE, run_snippet, snippets


@pytest.mark.parametrize("snippet", snippets(), ids=range(len(snippets())))
def test_the_readmes_snippet_runs_as_written(tmp_path, snippet):
    assert run_snippet(tmp_path, snippet) == [ADVICE]
