"""Where the tests find the repository's own files."""

from pathlib import Path

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parents[1]
SAMPLES = ROOT / "tests" / "samples"
