"""The logistic refinement, on tall data that least squares fits badly."""

import tempfile

from preval import PreVal

from .data import SKEWED_SHAPES, compute_log_loss, generate_skewed_data
from .fit import Warm, bind_streaming_fit
from .memory import measure_peak_bytes


def create_estimator(refine):
    """Return a ``PreVal``, or make asv skip the benchmark on commits without ``refine``."""
    if "refine" not in PreVal().get_params():
        raise NotImplementedError
    return PreVal(refine=refine)


class Refinement(Warm):
    params = (list(SKEWED_SHAPES), [True, False])
    param_names = ("data", "refine")

    def setup(self, name, refine):
        X, y, *self.test = generate_skewed_data(name)
        self.model = create_estimator(refine)
        self.prepare(lambda: self.model.fit(X, y))

    def time_fit(self, *_):
        self.fit()

    def track_log_loss(self, *_):
        return compute_log_loss(self.model, *self.test)

    def track_allocated(self, *_):
        return measure_peak_bytes(self.fit)

    track_log_loss.unit, track_allocated.unit = "nats", "bytes"


class Streaming(Warm):
    params = ("memmap", "batches", "dask")
    param_names = ("source",)

    def setup(self, source):
        self.directory = tempfile.TemporaryDirectory()
        self.prepare(
            bind_streaming_fit(source, *generate_skewed_data("long table")[:2], self.directory.name)
        )

    def teardown(self, _):
        self.directory.cleanup()

    def time_fit(self, _):
        self.fit()
