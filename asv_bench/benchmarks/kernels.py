from contextlib import ExitStack

import numpy as np

import preval.backend
from preval.backend import Targets, get_backend

from .data import generate_factor_data, require_backend

KERNELS = [
    "summarize",
    "standardize",
    "add_gram",
    "multiply",
    "multiply_compressed",
    "class_sums",
    "multiply_triangular",
    "inverse_factor",
    "squared_norms",
    "loo_scores",
    "solve_groups",
    "softmax_residuals",
    "calibration_derivatives",
    "add_logistic_gradient",
]


class Kernels:
    params = (KERNELS, ["numpy", "cupy"])
    param_names = ("kernel", "backend")
    rounds = 1

    def setup(self, kernel, name):
        self.stack = ExitStack()
        require_backend(name)
        self.backend = backend = self.stack.enter_context(get_backend(name).activate(None, None))
        n, p, k = 20_000, 256, 20
        X, y, *_ = generate_factor_data(n, p, k, n_test=1)
        xp, X, labels = backend.xp, backend.load(X), backend.to_device(y.astype("i4"))
        self.X, scores, ones, identity = X, X[:, :k].T.copy(), xp.ones(n), xp.eye(p, dtype="f4")
        targets = Targets(labels, ones.astype("f4"), np.zeros(k))
        group_rows = backend.to_device(np.arange(n).reshape(-1, 5))
        if not hasattr(backend, kernel):  # asv also runs this on older commits
            raise NotImplementedError
        coefficients, row_indices = xp.ones((k, p + 1), "f4") / p, xp.arange(n)
        entries = xp.arange(p + 1) * 1000, xp.arange(1000 * p) * 7919 % n, xp.ones(1000 * p, "f4")
        self.build_arguments = {  # arguments that a kernel would modify are copied
            "summarize": lambda: (X, np.ones(n), np.arange(p, dtype="u8")),
            "standardize": lambda: (X, ones[:p], ones[:p], ones, X.dtype),
            "add_gram": lambda: (identity.copy(), X.T),
            "multiply": lambda: (scores, X),
            "multiply_compressed": lambda: (preval.backend.CompressedRows(*entries), X),
            "class_sums": lambda: (X, labels, ones, k),
            "multiply_triangular": lambda: (X, identity),
            "inverse_factor": lambda: (xp.eye(2000, dtype="f4"), 1.0),
            "squared_norms": lambda: (X,),
            "loo_scores": lambda: (scores.copy(), ones, ones, labels, ones[:k] / k),
            "solve_groups": lambda: (X, ones / n, group_rows, scores.copy(), 1.0, 1.0),
            "softmax_residuals": lambda: (scores.copy(), targets),
            "calibration_derivatives": lambda: (scores, 1.0, np.zeros(k), targets),
            "add_logistic_gradient": lambda: (
                0 * coefficients,
                preval.backend.LogisticModel(ones[:p], ones[:p], coefficients),
                X,
                row_indices,
                targets,
            ),
        }[kernel]
        self.time_kernel(kernel, name)

    def teardown(self, *_):
        self.stack.close()

    def time_kernel(self, kernel, _):
        getattr(self.backend, kernel)(*self.build_arguments())
        float(self.X[0, 0])  # synchronizes a GPU
