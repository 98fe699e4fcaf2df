"""BLAS and LAPACK get integers of the width that SciPy was built with."""

import runpy

import numpy as np
import pytest
import scipy

from preval_numpy import _blas


@pytest.mark.parametrize(
    ("config", "expected_bytes"),
    [
        ({}, 4),
        ({"has ilp64": True, "cython blas ilp64": False}, 4),
        ({"has ilp64": True, "cython blas ilp64": True}, 8),
    ],
    ids=["before 1.18", "mixed", "ilp64"],
)
def test_every_integer_argument_has_the_configured_width(config, expected_bytes, monkeypatch):
    monkeypatch.setattr(scipy, "show_config", lambda mode: {"Build Dependencies": {"blas": config}})
    functions, arguments = runpy.run_path(_blas.__file__), []
    functions["_call_routine"].__globals__["_load_routine"] = lambda *_: (
        lambda *args: arguments.extend(args)
    )
    functions["gemm"](np.ones((3, 5)), np.ones((3, 4)), np.ones((4, 5)))
    functions["invert_cholesky"](np.eye(6))
    scalars = [argument._obj for argument in arguments if hasattr(argument, "_obj")]
    integers = [scalar for scalar in scalars if isinstance(scalar.value, int)]
    assert [integer.value for integer in integers] == [5, 3, 4, 5, 4, 5, 6, 6, 0, 6, 6, 0]
    assert {len(bytes(integer)) for integer in integers} == {expected_bytes}
