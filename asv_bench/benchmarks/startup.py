"""Import and first-fit times, each measured in a new process."""

FIT = """
import numpy as np
X = np.random.default_rng(0).normal(size=(100, 2000))
Classifier().fit(X, np.arange(100) % 3).predict(X)
"""
PREVAL_FIT = "from preval import PreVal as Classifier" + FIT
EMPTY_CACHE = """
import os, tempfile
cache = tempfile.TemporaryDirectory()
os.environ["NUMBA_CACHE_DIR"] = cache.name
"""


class Startup:
    rounds = 1
    repeat = 5

    def setup(self):
        exec(PREVAL_FIT, {})  # fills the kernel cache

    def timeraw_import(self):
        return "import preval"

    def timeraw_first_fit(self):
        return PREVAL_FIT

    def timeraw_first_fit_with_an_empty_cache(self):
        return EMPTY_CACHE + PREVAL_FIT
