"""Fit on a GPU. Needs the cuda12 or the cuda13 extra."""

import cupy
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from preval import PreVal

X, X_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)

# Host data is uploaded in blocks, so it may be larger than the GPU's memory.
model = PreVal(backend="cupy").fit(X, y)
print(f"accuracy {model.score(X_test, y_test):.2f}")

# Data that is already on the GPU is used in place, and its predictions stay there.
proba = PreVal().fit(cupy.asarray(X), y).predict_proba(cupy.asarray(X_test))
print(type(proba), proba.shape)
