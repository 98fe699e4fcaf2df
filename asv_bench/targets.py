"""Measure the speed and memory targets that compare one method with another."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import timeit
import tracemalloc
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from benchmarks import startup
from benchmarks.data import (
    SHAPES,
    SKEWED_SHAPES,
    compute_log_loss,
    generate_documents,
    generate_factor_data,
    generate_named_data,
    generate_skewed_data,
)
from benchmarks.fit import bind_streaming_fit, generate_row_options, to_frame
from benchmarks.many import few_useful, tagged
from benchmarks.memory import measure_peak_bytes
from benchmarks.peers import create_untuned_peers
from benchmarks.ratios import SMALL_SHAPES
from benchmarks.tables import TABLE_ROW_COUNTS, add_missing_values, generate_raw_table
from benchmarks.threads import LONG_FITS, STAGES, generate_long_fit, profile_stages
from benchmarks.timing import measure_best_times, print_header, print_row
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, RidgeClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from threadpoolctl import threadpool_limits

from preval import PaperPreVal, PreVal, fit_many


def bind_fit(X, y, **fit_params):
    return lambda: PreVal().fit(X, y, **fit_params)


def measure_refinement():
    """Skewed data against the fastest untuned logistic fit. Targets: mean 3, least 0.8."""
    print_header(
        "Data", "ms", "Over ridge alone", "Times faster", "Log-loss", "Ridge's", "Logistic's"
    )
    for name, shape in SKEWED_SHAPES.items():
        X, y, *test = generate_skewed_data(name)
        peers = [*create_untuned_peers(X, y).values()]
        models = [PreVal(), PreVal(refine=False), *peers]
        preval_time, ridge_time, *peer_times = measure_best_times(
            *(partial(model.fit, X, y) for model in models)
        )
        logistic_time, models[2:] = min(peer_times), [peers[np.argmin(peer_times)]]
        print_row(
            "{}: {:,} × {:,}, {} classes".format(name, *shape),
            f"{1e3 * preval_time:.0f}",
            *(f"{ratio:.1f}" for ratio in (preval_time / ridge_time, logistic_time / preval_time)),
            *(f"{compute_log_loss(model, *test):.3f}" for model in models),
        )


def measure_input_options():
    """Time against the plain fit. Targets: 1.3 for frames, 1.5 for weights and groups of 5."""
    names = ["weights", "groups of 5", "4 groups"]
    print_header("Shape", "pandas", "polars", *names)
    for shape in SHAPES:
        X, y, *_ = generate_named_data(shape)
        fits = [bind_fit(to_frame(library, X), y) for library in ("pandas", "polars")]
        fits += [bind_fit(X, y, **generate_row_options(name, len(y))) for name in names]
        base_time, *other_times = measure_best_times(bind_fit(X, y), *fits)
        print_row(shape, *(f"{t / base_time:.2f}" for t in other_times))


def measure_missing_values():
    """Time with 5% of the entries missing, over that with none. Targets: 1.3 and 1.5."""
    print_header("Shape", "Fit", "Prediction")
    for shape in SHAPES:
        X, y, *_ = generate_named_data(shape)
        X_missing = add_missing_values(X)
        model = PreVal().fit(X_missing, y)
        fits = measure_best_times(bind_fit(X, y), bind_fit(X_missing, y))
        predictions = measure_best_times(
            *(partial(model.predict_proba, data) for data in (X, X_missing))
        )
        print_row(
            shape,
            *(f"{missing_time / base_time:.2f}" for base_time, missing_time in (fits, predictions)),
        )


def measure_raw_tables():
    """Raw frames against impute, one-hot, scale and one untuned LogisticRegression. Target: 3."""
    print_header("Rows", "Terms", "ms", "Times faster", "Log-loss", "Logistic's")
    for row_count in TABLE_ROW_COUNTS:
        X, y, *test = generate_raw_table(row_count)
        numeric_pipeline = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
        encoder = OneHotEncoder(handle_unknown="ignore")
        transformer = make_column_transformer(
            (numeric_pipeline, list(X.select_dtypes("number"))), remainder=encoder
        )
        models = PreVal(), make_pipeline(transformer, LogisticRegression(max_iter=1000))
        preval_time, baseline_time = measure_best_times(
            *(partial(model.fit, X, y) for model in models)
        )
        times = f"{1e3 * preval_time:.0f}", f"{baseline_time / preval_time:.1f}"
        losses = (f"{compute_log_loss(model, *test):.3f}" for model in models)
        print_row(f"{row_count:,}", len(models[0].term_names_), *times, *losses)


def measure_many_targets():
    """Many targets. Targets: 4 times one label, a quarter of the ridge's time, 30 times faster."""
    X, Y = tagged(20_000, 768, 40)
    ridge = partial(RidgeClassifierCV(np.logspace(-3, 3, 10)).fit, X, Y)
    single_time, matrix_time, baseline_time = measure_best_times(
        bind_fit(X, Y[:, 0]), bind_fit(X, Y), ridge
    )
    print_header(
        "40 labels on 20,000 × 768, s", "Over one label", "Times faster than RidgeClassifierCV"
    )
    print_row(
        f"{matrix_time:.2f}",
        f"{matrix_time / single_time:.1f}",
        f"{baseline_time / matrix_time:.1f}",
    )

    X, Y = tagged(500, 10_000, 1000)
    print_header("1,000 targets on 500 × 10,000", "s", "Times faster than separate fits")
    for name, targets in ("2 classes", list(Y.T)), ("3 classes", list((Y + Y[:, ::-1]).T)):
        fit_separately = partial(lambda subset: [PreVal().fit(X, y) for y in subset], targets[::50])
        separate_time, joint_time = measure_best_times(
            fit_separately, partial(fit_many, X, targets)
        )
        print_row(name, f"{joint_time:.2f}", f"{50 * separate_time / joint_time:.0f}")

    X, Y = tagged(100_000, 384, 1000)
    print_header(
        "1,000 labels on 100,000 × 384: max_memory, MB", "Allocated, MB", "Of that, loo_ arrays"
    )
    for max_memory in (None, 3e8):
        model = PreVal(max_memory=max_memory)
        peak_bytes = measure_peak_bytes(partial(model.fit, X, Y))
        retained_bytes = model.loo_proba_.nbytes + model.loo_labels_.nbytes
        print_row(
            max_memory and f"{max_memory / 1e6:.0f}",
            f"{peak_bytes / 1e6:.0f}",
            f"{retained_bytes / 1e6:.0f}",
        )


def measure_feature_selection():
    """max_features="auto" against tuned L1 logistic regression. Target: 20 times faster."""
    print_header(
        "Shift of 10 columns in 10,000", "Columns kept", "Times faster", "Log-loss", "L1's"
    )
    for shift in (0.6, 1.0, 1.5):
        X, y, *test = few_useful(shift)
        lasso = LogisticRegressionCV(l1_ratios=[1], solver="liblinear", scoring="neg_log_loss")
        models = PreVal(max_features="auto"), lasso
        preval_time, baseline_time = measure_best_times(
            *(partial(model.fit, X, y) for model in models)
        )
        losses = (f"{compute_log_loss(model, *test):.3f}" for model in models)
        print_row(
            shift, np.count_nonzero(models[0].coef_), f"{baseline_time / preval_time:.0f}", *losses
        )


def measure_paper_algorithm():
    """PaperPreVal against aeon's port of the paper's code. Target: 3 times faster."""
    from aeon.classification.sklearn import PrevalidatedRidgeClassifier

    print_header("Shape", "ms", "Times faster", "Largest difference in probability")
    for shape in SHAPES:
        X, y, X_test, _ = generate_named_data(shape)
        models = PaperPreVal(), PrevalidatedRidgeClassifier()
        preval_time, baseline_time = measure_best_times(
            *(partial(model.fit, X, y) for model in models)
        )
        preval_proba, baseline_proba = (model.predict_proba(X_test) for model in models)
        max_difference = np.abs(preval_proba - baseline_proba).max()
        print_row(
            shape,
            f"{1e3 * preval_time:.0f}",
            f"{baseline_time / preval_time:.1f}",
            f"{max_difference:.4f}",
        )


def measure_small_fits():
    """200 consecutive fits, as a searchlight makes, against RidgeClassifierCV. Target: 2.5."""
    print_header("Shape", "Each fit, ms", "Times faster")
    for n, p in SMALL_SHAPES:
        X, y, *_ = generate_factor_data(n, p, 2)
        fits = bind_fit(X, y), partial(RidgeClassifierCV(np.logspace(-3, 3, 10)).fit, X, y)
        preval_time, baseline_time = measure_best_times(
            *(partial(timeit.timeit, fit, number=200) for fit in fits)
        )
        print_row(f"{n} × {p}", f"{5 * preval_time:.2f}", f"{baseline_time / preval_time:.1f}")


def measure_thread_speedup():
    """One thread's time against two threads'. Target: 1.7 on fits over 30 ms."""
    print_header("Shape", "Two threads, ms", "Speed-up")
    for shape in SHAPES:
        X, y, *_ = generate_named_data(shape)
        best_times = {1: np.inf, 2: np.inf}
        for thread_count in (1, 2) * 4:
            with threadpool_limits(thread_count):
                fit = partial(PreVal(n_jobs=thread_count).fit, X, y)
                (seconds,) = measure_best_times(fit, max_rounds=2)
                best_times[thread_count] = min(best_times[thread_count], seconds)
        print_row(shape, f"{1e3 * best_times[2]:.1f}", f"{best_times[1] / best_times[2]:.2f}")


def measure_stage_threads():
    """Each stage's serial ms, and its threads at n_jobs=16 and 64. Target: 5% serial."""
    names = [*STAGES, "Fit"]
    print_header("Shape", *names, "Serial")
    for shape in LONG_FITS:
        X, y = generate_long_fit(shape)
        PreVal().fit(X, y)
        few, many = (profile_stages(X, y, n_jobs) for n_jobs in (16, 64))
        cells = (
            f"{1e3 * few[name].serial:.0f}; {few[name].thread_count:.0f}, "
            f"{many[name].thread_count:.0f}"
            for name in names
        )
        print_row(shape, *cells, f"{few['Fit'].serial / few['Fit'].total:.0%}")


def measure_prediction():
    """LogisticRegression's predict_proba time against PreVal's. Targets: 5 and 1.8."""
    print_header("Features, classes, type", "One row", "100,000 rows")
    for p, k, dtype in (
        (20, 5, "f8"),
        (784, 2, "f4"),
        (784, 10, "f4"),
        (784, 10, "f8"),
        (512, 100, "f4"),
    ):
        X, y, X_test, _ = generate_factor_data(2000, p, k, n_test=100_000)
        X, X_test = X.astype(dtype), X_test.astype(dtype)
        methods = [model.fit(X, y).predict_proba for model in (PreVal(), LogisticRegression())]
        row_times = measure_best_times(
            *(partial(timeit.timeit, partial(m, X_test[:1]), number=500) for m in methods)
        )
        batch_times = measure_best_times(*(partial(method, X_test) for method in methods))
        print_row(
            f"{p}, {k}, {X.dtype}",
            f"{row_times[1] / row_times[0]:.1f}",
            f"{batch_times[1] / batch_times[0]:.1f}",
        )


def measure_startup():
    """New processes. Targets: 1.5 times NumPy's import, less than RidgeClassifierCV, and 4 s."""
    ridge = "from sklearn.linear_model import RidgeClassifierCV as Classifier"
    scripts = {
        "`import numpy`": "import numpy",
        "`import preval`": "import preval",
        "Import, fit and predict: PreVal": startup.PREVAL_FIT,
        "The same with RidgeClassifierCV": ridge + startup.FIT,
        "PreVal with an empty kernel cache": startup.EMPTY_CACHE + startup.PREVAL_FIT,
    }
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    runs = [
        partial(subprocess.run, [sys.executable, "-c", code], env=env, check=True)
        for code in scripts.values()
    ]
    print_header("Script", "Seconds")
    for name, seconds in zip(scripts, measure_best_times(*runs, seconds=6), strict=True):
        print_row(name, f"{seconds:.3f}")


def measure_streaming():
    """Time against the in-memory fit. Targets: 1.3, 1.3 and 1.6."""
    import dask.array
    from dask.distributed import Client

    print_header("Shape", "In memory, s", "Memory map", "Batches", "Two one-core Dask workers")
    for n, p in ((60_000, 784), (400_000, 1024), (3000, 40_000)):
        X, y, *_ = generate_factor_data(n, p, 10, n_test=1)
        client_options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        with tempfile.TemporaryDirectory() as directory:
            fits = [bind_streaming_fit(source, X, y, directory) for source in ("memmap", "batches")]
            base_time, *other_times = measure_best_times(bind_fit(X, y), *fits, seconds=8)
        # Started only now, so that the workers do not compete with the other fits.
        with Client(n_workers=2, threads_per_worker=1, **client_options):
            chunks = (n // 16, p) if n > p else (n, p // 16)
            X_distributed = dask.array.from_array(X, chunks, name=False).persist()
            other_times += measure_best_times(bind_fit(X_distributed, y), seconds=8)
        print_row(
            f"{n:,} × {p:,}", f"{base_time:.2f}", *(f"{t / base_time:.2f}" for t in other_times)
        )


def measure_scaling():
    """The time for ten times the rows or the columns. Target: 11."""
    print_header("From", "To", "Time ratio")
    for shapes in (
        ((50_000, 512), (500_000, 512)),
        ((200_000, 20), (2_000_000, 20)),
        ((1000, 20_000), (1000, 200_000)),
    ):
        small_time, large_time = measure_best_times(
            *(bind_fit(*generate_factor_data(*s, 10, n_test=1)[:2]) for s in shapes), seconds=6
        )
        print_row(*(f"{n:,} × {p:,}" for n, p in shapes), f"{large_time / small_time:.1f}")


def measure_memory():
    """Bytes allocated beyond X. Target: three m × m matrices, a few n × k arrays and a block."""
    print_header("Shape", "Allocated, MB", "Three m × m, MB", "One n × k, MB")
    for n, p, k in (
        *map(SHAPES.get, ["wide-large", "tall", "many-classes"]),
        (30_000, 4000, 10),
        (10**6, 1, 2),
    ):
        fit = bind_fit(*generate_factor_data(n, p, k, n_test=1)[:2])
        fit()
        sizes = measure_peak_bytes(fit), 12 * min(n, p) ** 2, 4 * n * k
        print_row(f"{n:,} × {p:,}, {k} classes", *(f"{size / 1e6:.0f}" for size in sizes))


def measure_large_file():
    """A 10 GB memory-mapped file, of more than 2³¹ entries. Target: 1 GB allocated."""
    n, p, model = 2_500_000, 1024, PreVal()
    with tempfile.TemporaryDirectory() as directory:
        X = np.lib.format.open_memmap(Path(directory) / "X.npy", "w+", "f4", (n, p))
        _, y, *test = generate_factor_data(n, p, 10, n_test=20_000, out=X)
        X.flush()
        start = time.perf_counter()
        peak_bytes = measure_peak_bytes(lambda: model.fit(X, y))
        seconds = time.perf_counter() - start
    print_header("Seconds", "Allocated, MB", "Leave-one-out accuracy", "Test accuracy")
    print_row(
        f"{seconds:.1f}",
        f"{peak_bytes / 1e6:.0f}",
        f"{model.loo_accuracy_:.3f}",
        f"{model.score(*test):.3f}",
    )


def measure_sparse_text(files):
    """Sparse text against one untuned LogisticRegression. Target: faster, with a lower loss."""
    print_header(
        "Shape", "Entries", "Seconds", "Times faster", "Allocated, MB", "Log-loss", "Logistic's"
    )
    for n in [None] if files else [10_000, 100_000]:
        if files:
            X, y = sparse.load_npz(files[0]), np.load(files[1])
        else:
            X, y = generate_documents(n * 10 // 9, 300_000, 20, word_count=120)
        is_test = np.arange(len(y)) % 10 == 0
        X, y, *test = X[~is_test], y[~is_test], X[is_test], y[is_test]
        models = PreVal(), LogisticRegression(max_iter=1000)
        preval_time, baseline_time = measure_best_times(
            *(partial(model.fit, X, y) for model in models), max_rounds=3
        )
        print_row(
            "{:,} × {:,}".format(*X.shape),
            f"{X.nnz:,}",
            f"{preval_time:.1f}",
            f"{baseline_time / preval_time:.1f}",
            f"{measure_peak_bytes(bind_fit(X, y)) / 1e6:.0f}",
            *(f"{compute_log_loss(model, *test):.3f}" for model in models),
        )


def measure_large_square_matrix():
    """An 8 GB memory map whose Gram matrix exceeds a max_memory of 4 GB."""
    n, model = 45_000, PreVal(max_memory=4e9)
    with tempfile.TemporaryDirectory() as directory:
        out = np.lib.format.open_memmap(Path(directory) / "X.npy", "w+", "f4", (n, n))
        X, y, *test = generate_factor_data(n, n, 10, out=out)
        tracemalloc.start()
        start = time.perf_counter()
        model.fit(X, y)
        seconds, peak_bytes = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    print_header("Solver", "Seconds", "Allocated, MB", "Estimated log-loss", "Test log-loss")
    losses = (f"{loss:.3f}" for loss in (model.loo_log_loss_, compute_log_loss(model, *test)))
    print_row(model.solver_, f"{seconds:.0f}", f"{peak_bytes / 1e6:.0f}", *losses)


TABLES = {  # by command-line name
    "refinement": measure_refinement,
    "options": measure_input_options,
    "missing": measure_missing_values,
    "tables": measure_raw_tables,
    "many": measure_many_targets,
    "signature": measure_feature_selection,
    "paper": measure_paper_algorithm,
    "small": measure_small_fits,
    "threads": measure_thread_speedup,
    "stages": measure_stage_threads,
    "predict": measure_prediction,
    "start": measure_startup,
    "streaming": measure_streaming,
    "scaling": measure_scaling,
    "memory": measure_memory,
    "huge": measure_large_file,
    "square": measure_large_square_matrix,
    "text": measure_sparse_text,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(TABLES), help=", ".join(TABLES))
    parser.add_argument("--text", nargs=2, metavar=("X.npz", "y.npy"), help="a real corpus")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in args.names:
        print(f"\n{name}: {TABLES[name].__doc__}")
        TABLES[name](args.text) if name == "text" else TABLES[name]()
