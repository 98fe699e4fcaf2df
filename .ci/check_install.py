"""Fit with an installed copy that has only the required dependencies."""

import sys
from importlib.metadata import entry_points

import numpy as np

import preval
from preval_cupy._kernels import source

X = np.random.default_rng(0).normal(size=(300, 40))
y = np.digitize(X[:, 0], [-0.5, 0.5])
accuracy = preval.PreVal().fit(X[:200], y[:200]).score(X[200:], y[200:])

assert preval.__file__.startswith(sys.prefix), preval.__file__
assert accuracy > 0.6, accuracy
assert entry_points(group="preval.backends").names == {"numpy", "cupy"}
assert "__global__" in source("float32", "float32")
print(f"Installed preval {preval.__version__} fits, with accuracy {accuracy:.2f}")
