import tracemalloc

from preval import PreVal

from .data import generate_documents, generate_named_data


def measure_peak_bytes(action):
    """Return the peak bytes that ``action`` allocates, excluding X and memory-mapped files."""
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


class Memory:
    params = ("narrow", "wide-large", "tall", "many-classes", "sparse")
    param_names = ("shape",)

    def setup(self, shape):
        self.X, self.y, *_ = (
            generate_documents(4000, 50_000, 10)
            if shape == "sparse"
            else generate_named_data(shape)
        )

    def peakmem_fit_and_predict(self, _):
        PreVal().fit(self.X, self.y).predict_proba(self.X)

    def track_bytes_beyond_x(self, _):
        PreVal().fit(self.X, self.y)
        return measure_peak_bytes(lambda: PreVal().fit(self.X, self.y))

    track_bytes_beyond_x.unit = "bytes"
