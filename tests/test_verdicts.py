import numpy as np
import pytest

from mpr.errors import InputError
from mpr.verdicts import Verdict, read_verdict


@pytest.mark.parametrize(
    ("value", "verdict"),
    [
        (None, None),
        (True, Verdict(True, "")),
        (np.float64(1) > 2, Verdict(False, "")),
        ((False, "test 2"), Verdict(False, "test 2")),
        ([np.True_, None], Verdict(True, "")),
    ],
)
def test_a_verdict_is_read_as_plain_values(value, verdict):
    assert repr(read_verdict(value, "The check")) == repr(verdict)


@pytest.mark.parametrize("value", ["FAIL", "no", 0, 1, 0.9, (), (0, "x"), {"passed": False}])
def test_anything_else_is_an_error(value):
    with pytest.raises(InputError, match=r"The check returned .* not a verdict"):
        read_verdict(value, "The check")
