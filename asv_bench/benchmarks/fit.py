import tempfile
from pathlib import Path

import numpy as np

from preval import PaperPreVal, PreVal

from .data import (
    FLAWS,
    SHAPES,
    compute_log_loss,
    generate_documents,
    generate_flawed_data,
    generate_named_data,
    require_backend,
)

SOLVER_SHAPES = ["frame", "tall"]  # for the dual solver and the primal solver


class Warm:
    """Runs each fit once first, so that compilation is not timed."""

    repeat = (3, 10, 5.0)
    rounds = 1
    warmup_time = 0

    def prepare(self, fit):
        self.fit = fit
        fit()


class Shapes(Warm):
    params = (list(SHAPES), ["numpy", "cupy"])
    param_names = ("shape", "backend")

    def setup(self, shape, backend):
        require_backend(backend)
        X, y, *_ = generate_named_data(shape)
        self.prepare(lambda: PreVal(backend=backend).fit(X, y))

    def time_fit(self, *_):
        self.fit()


class Tiles(Warm):
    params = (["narrow", "omics", "wide", "tall"], [True, False])
    param_names = ("shape", "tiles")

    def setup(self, shape, tiles):
        from preval_numpy import NumpyBackend

        X, y, *_ = generate_named_data(shape)
        try:
            backend = NumpyBackend(tiles)
        except TypeError as error:  # asv also runs this on commits that have no such option
            raise NotImplementedError(error) from None
        self.prepare(lambda: PreVal(backend=backend).fit(X, y))

    def time_fit(self, *_):
        self.fit()


class Published(Warm):
    params = ("omics", "many-classes")
    param_names = ("shape",)

    def setup(self, shape):
        X, y, *_ = generate_named_data(shape)
        self.prepare(lambda: PaperPreVal().fit(X, y))

    def time_fit(self, _):
        self.fit()


def to_frame(library, X):
    names = [f"x{j}" for j in range(X.shape[1])]
    if library == "polars":
        import polars

        return polars.DataFrame(X, names, orient="row")
    import pandas

    return pandas.DataFrame(X, columns=names)


class Inputs(Warm):
    params = (SOLVER_SHAPES, ["float64", "fortran", "int16", "strided", "pandas", "polars"])
    param_names = ("shape", "form")

    def setup(self, shape, form):
        X, y, *_ = generate_named_data(shape)
        X = {
            "float64": lambda: X.astype("f8"),
            "fortran": lambda: np.asfortranarray(X),
            "int16": lambda: (100 * X).astype("i2"),
            "strided": lambda: X.repeat(2, axis=1)[:, ::2],
        }.get(form, lambda: to_frame(form, X))()
        self.prepare(lambda: PreVal().fit(X, y))

    def time_fit(self, *_):
        self.fit()


def generate_row_options(name, n):
    rng = np.random.default_rng(0)
    return {
        "weights": {"sample_weight": rng.uniform(0.5, 2, n)},
        "counts": {"sample_weight": rng.poisson(1, n)},
        "groups of 5": {"groups": np.arange(n) // 5},
        "4 groups": {"groups": np.arange(n) % 4},
    }[name]


class WeightsAndGroups(Warm):
    params = (SOLVER_SHAPES, ["weights", "counts", "groups of 5", "4 groups"])
    param_names = ("shape", "option")

    def setup(self, shape, option):
        X, y, *_ = generate_named_data(shape)
        fit_params = generate_row_options(option, len(y))
        self.prepare(lambda: PreVal().fit(X, y, **fit_params))

    def time_fit(self, *_):
        self.fit()


class Flaws(Warm):
    params = (SOLVER_SHAPES, FLAWS)
    param_names = ("shape", "flaw")

    def setup(self, shape, flaw):
        X, y, *_ = generate_flawed_data(shape, flaw)
        self.prepare(lambda: PreVal().fit(X, y))

    def time_fit(self, *_):
        self.fit()


class Sparse(Warm):
    params = ([(3_000, 50_000), (100_000, 1_000)], ["numpy", "cupy"])
    param_names = ("shape", "backend")

    def setup(self, shape, backend):
        require_backend(backend)
        X, y = generate_documents(*shape, k=10, word_count=50)
        self.prepare(lambda: PreVal(backend=backend).fit(X, y))

    def time_fit(self, *_):
        self.fit()


class Solvers(Warm):
    params = (["text", "hashed text", "dense"], ["gram", "cg"])
    param_names = ("data", "solver")

    def setup(self, name, solver):
        if "solver" not in PreVal().get_params():  # asv also runs this on older commits
            raise NotImplementedError
        if name == "dense":
            X, y, *self.test = generate_named_data("square")
        else:
            X, y = generate_documents(
                6000, 2**20 if name == "hashed text" else 30_000, k=10, word_count=50
            )
            X, y, *self.test = X[:4000], y[:4000], X[4000:], y[4000:]
        self.model = PreVal(solver=solver)
        self.prepare(lambda: self.model.fit(X, y))

    def time_fit(self, *_):
        self.fit()

    def track_log_loss(self, *_):
        return compute_log_loss(self.model, *self.test)

    track_log_loss.unit = "nats"


def bind_streaming_fit(source, X, y, directory):
    """Return a function that fits from ``source``: "memmap", "batches" or "dask"."""
    if source == "batches":
        batch_size = len(y) // 50
        batches = [
            (X[start : start + batch_size], y[start : start + batch_size])
            for start in range(0, len(y), batch_size)
        ]
        return lambda: PreVal().fit_batches(batches)
    np.save(Path(directory) / "X.npy", X)
    X = np.load(Path(directory) / "X.npy", mmap_mode="r")
    if source == "dask":
        import dask.array

        X = dask.array.from_array(X, chunks=(len(y) // 8, -1), name=False)
    return lambda: PreVal().fit(X, y)


class Streaming(Warm):
    params = (SOLVER_SHAPES, ["memmap", "batches", "dask"])
    param_names = ("shape", "source")

    def setup(self, shape, source):
        self.directory = tempfile.TemporaryDirectory()
        self.prepare(
            bind_streaming_fit(source, *generate_named_data(shape)[:2], self.directory.name)
        )

    def teardown(self, *_):
        self.directory.cleanup()

    def time_fit(self, *_):
        self.fit()
