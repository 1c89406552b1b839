import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

STATE = tempfile.TemporaryDirectory(prefix="mpr-state-")
os.environ.update(
    XDG_STATE_HOME=STATE.name,
    ANONYMIZED_TELEMETRY="False",
    HF_HUB_DISABLE_TELEMETRY="1",
    LANGGRAPH_CLI_NO_ANALYTICS="1",
    LANGGRAPH_NO_VERSION_CHECK="1",
    LANGSMITH_TRACING="false",
    RAY_USAGE_STATS_ENABLED="0",
)
for name in list(os.environ):
    if name.startswith(("MPR_", "OPENAI_")) or name == "ALFWORLD_DATA":
        del os.environ[name]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session")
def shared():
    """Real games and recorded cases, which are not part of this repository."""
    folder = ROOT.parent / "shared"
    if not (folder / "alfworld").is_dir():
        pytest.skip("needs the real ALFWorld games and recorded cases in ../shared")
    return folder
