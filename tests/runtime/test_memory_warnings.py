"""Where memory is too short for a stage, the fit says so."""

import numpy as np
import pytest

from preval import PreVal
from tests.support import make_gaussian, make_skewed


def test_skipped_refinement_warns():
    X, y, *_ = make_skewed(3000, 400, 40, strength=8, n_test=1)
    assert PreVal().fit(X, y).logistic_share_ > 0
    with pytest.warns(UserWarning, match="Too little memory is available for logistic refinement"):
        assert PreVal(max_memory=1.6e7).fit(X, y).logistic_share_ == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "second model of the 8 strongest"), ({"max_features": "auto"}, "compared up to 1 col")],
)
def test_skipped_column_models_warn(options, message, monkeypatch):
    monkeypatch.setattr("preval._runtime.memory.Memory.can_allocate", lambda *_: False)
    X, y, *_ = make_gaussian(200, 2000, separation=0, n_test=1)
    X[:, :8] += 2 * np.array([-1, 1])[y, None]
    with pytest.warns(UserWarning, match=message):
        PreVal(**options).fit(X, y)
