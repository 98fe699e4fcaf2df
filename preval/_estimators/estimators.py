"""The estimators. The fitting code is imported lazily, so that prediction does not load it."""

import os
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import IO, TYPE_CHECKING, Any, Self

from preval._estimators import conformal
from preval._estimators.classifier import LinearClassifier
from preval._estimators.diagnostics import warn_about_data
from preval._estimators.held_out import get_held_out_arrays, has_held_out
from preval._estimators.saving import restore_model
from preval._inputs.encoding import Encoding
from preval._inputs.features import Features, check_features
from preval._inputs.label_matrix import is_label_matrix, read_label_matrix
from preval._inputs.labels import check_index_order
from preval._inputs.options import Options, check_options
from preval._inputs.row_order import align_rows
from preval._inputs.tables.table import Table
from preval._utils.arrays import is_gpu_sparse
from preval._utils.types import Host, Matrix

if TYPE_CHECKING:
    from preval._fit.pipeline import Reader
    from preval.backend import Backend

_SPARSE_MEMORY_FRACTION = 0.25  # for the terms of a Dask frame with many levels


class PreVal(LinearClassifier):
    """Prevalidated ridge classifier: calibrated probabilities with nothing to tune.

    Ridge regression of the class indicators gives every training row's leave-one-out score in
    closed form. The map from scores to probabilities, and the penalty, are fitted on those.
    With more rows than features, the result is refined toward the optimum of the log-loss.

    Parameters
    ----------
    lambdas : float or sequence of float, optional
        Candidate penalties. By default the penalty is found by an adaptive search.
    backend : str or Backend, default "auto"
        ``"numpy"``, ``"cupy"``, a plugin's name, or a backend object. ``"auto"`` is CuPy for
        data that is already on a GPU, and NumPy otherwise.
    standardize : bool, default True
        Scale the columns. If False, they are only centred.
    calibration : {"auto", "scale"}, default "auto"
        ``"scale"`` fits one scale and an intercept for each class. With three classes or more,
        ``"auto"`` also mixes the classes' scores, if that lowers the held-out loss. With a label
        matrix, it mixes the labels' scores.
    refine : bool, default True
        With more rows than features, also fit a logistic model, and blend it in if that lowers
        the held-out loss. If False, the model is the calibrated ridge fit.
    solver : {"auto", "gram", "cg"}, default "auto"
        ``"gram"`` factorises a matrix of order min(rows, features), and holds each row out exactly.
        ``"cg"`` uses conjugate gradients and folds. ``"auto"`` selects it where it is cheaper, as
        on large sparse text, or where the matrix does not fit in memory.
    missing : {"impute", "error"}, default "impute"
        ``"impute"`` replaces a missing value with its column's mean, and adds a missing-value
        indicator if there are enough of them. ``"error"`` raises, in the fit and in prediction.
    unpenalized : names, indices or a mask of columns, optional
        Columns that get no penalty, as with glmnet's ``penalty.factor=0``, such as a treatment or
        clinical covariates. Their coefficients are adjusted for the other columns.
    max_features : int or "auto", optional
        The number of penalised columns to keep: those most related to y. They are selected inside
        each fold, so the estimates stay unbiased. ``"auto"`` searches from 1 to 200.
    class_weight : "balanced" or dict, optional
        Multiplies each row's weight by its class's.
    dtype : {"auto", "float32", "float64"}, default "auto"
        The working precision. ``"auto"`` is float32 unless the fit is small or needs float64.
    max_memory : int, optional
        Bytes of working memory, not counting X. By default, the available memory.
    n_jobs : int, optional
        Threads for the fit; by default, every core, within the CPU quota, ``NUMBA_NUM_THREADS``,
        ``OMP_NUM_THREADS`` and BLAS's thread count. It bounds BLAS too if threadpoolctl is
        installed.
    verbose : bool, default False
        Show progress on stderr. Needs tqdm.

    Attributes
    ----------
    classes_ : ndarray of shape (k,)
        The sorted labels. One with no weight gets a probability of about 0.
    coef_ : ndarray of shape (k, terms), or (1, terms) for two classes
        Coefficients in X's own units, as in ``LogisticRegression``. Each numeric column is one
        term. A categorical column has one for each level, and missing-value indicators come last.
    term_names_ : ndarray of shape (terms,)
        Names such as ``"age"``, ``"site=Leeds"`` and ``"bmi is missing"``.
    intercept_ : ndarray of shape (k,), or (1,) for two classes
        The logits of a row of zeros.
    n_features_in_ : int
        The number of columns.
    feature_names_in_ : ndarray of shape (p,)
        Set if X had text column names.
    feature_std_ : ndarray of shape (terms,)
        The terms' standard deviations.
    feature_importances_ : ndarray of shape (p,)
        For each column of X, the standard deviation of its contribution to the logits.
    ignored_features_ : dict
        The reason for each column that got no useful term, by its name or else its index.
    lambda_, scale_ : float
        The chosen penalty, and the scale applied to the standardised scores.
    path_ : ndarray of shape (evaluations, 2)
        Each penalty evaluated, in increasing order, and its calibration loss.
    logistic_share_ : float
        From 0 to 1: the blend weight of the logistic refinement. The three attributes above
        describe the ridge model, which has the remaining weight.
    solver_ : str
        ``"gram"`` or ``"cg"``: the solver that ran.
    loo_proba_ : ndarray of shape (n, k)
        Each training row's probabilities while it, its dependent rows and its group were held out.
    loo_labels_, loo_weights_ : ndarray of shape (n,)
        Each of those rows' index in ``classes_``, and its weight in the next two estimates.
    loo_log_loss_, loo_accuracy_ : float
        Cross-validated estimates, from ``loo_proba_``. They are NaN where no unbiased one exists,
        as when a class lies within one group.
    loo_rows_ : ndarray or None
        None, unless memory held only a sample of ``loo_proba_``: then, those rows' indices.

    Notes
    -----
    With a label matrix, ``classes_`` names its columns, and each has its own row of ``coef_``,
    its own column of ``loo_proba_`` and ``loo_labels_``, and its own entry in ``lambda_``,
    ``scale_``, ``logistic_share_`` and ``path_``.

    Examples
    --------
    >>> import numpy as np
    >>> from preval import PreVal
    >>> X = np.random.default_rng(0).normal(size=(200, 20))
    >>> PreVal().fit(X, X[:, 0] > 0).predict_proba(X[:3]).shape
    (3, 2)
    """

    logistic_share_: float
    solver_: str
    loo_proba_: Host
    loo_labels_: Host
    loo_weights_: Host
    loo_rows_: Host | None
    loo_log_loss_: float
    loo_accuracy_: float
    _set_limits: Host | None = None

    def __init__(
        self,
        lambdas: Any = None,
        *,
        backend: "str | Backend" = "auto",
        standardize: bool = True,
        calibration: str = "auto",
        refine: bool = True,
        solver: str = "auto",
        missing: str = "impute",
        unpenalized: Any = None,
        max_features: int | str | None = None,
        class_weight: Any = None,
        dtype: str = "auto",
        max_memory: float | None = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.lambdas = lambdas
        self.backend = backend
        self.standardize = standardize
        self.calibration = calibration
        self.refine = refine
        self.solver = solver
        self.missing = missing
        self.unpenalized = unpenalized
        self.max_features = max_features
        self.class_weight = class_weight
        self.dtype = dtype
        self.max_memory = max_memory
        self.n_jobs = n_jobs
        self.verbose = verbose

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit the model. If that fails, the previous fitted state is unchanged.

        Parameters
        ----------
        X : array-like of shape (n, p)
            An array, data frame, Arrow table, sparse matrix, tensor, AnnData, memory map, HDF5,
            Zarr or Dask array. It may have missing values, and columns of text or dates.
        y : array-like of shape (n,)
            Labels of any one sortable type. It may also be an (n, labels) matrix of 0 and 1, in
            which a missing value leaves the row unlabelled for that label.
        sample_weight : array-like of shape (n,), optional
            An integer weight is equivalent to that many duplicates of the row, and 0 to dropping
            it. A row is always held out with its full weight.
        groups : array-like of shape (n,), optional
            Rows with the same value, such as one patient's samples, are held out together.
            Without it, the fit looks for duplicates, replicates and interpolated rows, and warns
            if clusters of rows are ambiguous. ``np.arange(n)`` declares every row independent.

        Returns
        -------
        PreVal
            This model.
        """
        from preval._problem.reading import from_arrays

        options = check_options(self.get_params())
        X, y, sample_weight, groups = align_rows(X, y=y, sample_weight=sample_weight, groups=groups)
        features = check_features(X)
        encoding, matrix = encode_features(
            features, options, y=y, sample_weight=sample_weight, groups=groups
        )
        y, label_names = read_label_matrix(y) if is_label_matrix(y) else (y, None)
        read = partial(from_arrays, matrix, y, sample_weight, groups)
        X = X if is_gpu_sparse(X) else matrix  # X determines the device
        self._fit(X, encoding, read, options, label_names)
        warn_about_data([self], encoding, matrix)
        return self

    def fit_batches(self, batches: Iterable[Any]) -> Self:
        """Fit the model that ``fit`` would give on the concatenated batches.

        Parameters
        ----------
        batches : iterable of (X, y) or (X, y, sample_weight)
            It is iterated three to five times for clean data, and up to seven more where
            refinement helps. ``class_weight``, missing values, discrete columns, heavy tails and
            near-duplicates add passes too. Each pass must yield the same rows, in any order.

        Returns
        -------
        PreVal
            This model. ``loo_proba_`` is in the order of the last pass.
        """
        from preval._problem.reading import from_batches
        from preval._sources.batches import BatchSource

        options = check_options(self.get_params())
        source = BatchSource(batches, options.allows_missing)
        read = partial(from_batches, source)
        self._fit(source.first_batch, source.encoding, read, options, source.label_names)
        warn_about_data([self], source.encoding, source.first_batch)
        return self

    def predict_set(self, X: Any, coverage: float = 0.9, per_class: bool = True) -> Any:
        """Return for each row a set that contains the true class with probability ``coverage``.

        These are conformal sets, calibrated on the held-out probabilities of the training rows. If
        no class reaches its threshold, or neither the set nor any class has a probability of 0.5,
        the most probable classes are added up to ``coverage``.

        Parameters
        ----------
        X : array-like of shape (n, p)
            Features of any type that ``fit`` accepts.
        coverage : float, default 0.9
            From 0.01 to 0.999.
        per_class : bool, default True
            Reach that coverage for the rows of each class. If False, it holds only over all rows,
            and sets are smaller where some classes are rare.

        Returns
        -------
        bool array of shape (n, k)
            Columns follow ``classes_``, and no row is empty. With a label matrix, each true
            label is included with probability ``coverage``, and a row may be empty.
        """
        thresholds = conformal.interpolate_thresholds(
            self._get_set_thresholds(), coverage, per_class
        )
        link = conformal.predict_label_sets if self._is_multilabel else conformal.predict_class_sets
        return self._apply_link(partial(link, thresholds), X)

    def save(self, path: str | os.PathLike[str] | IO[bytes]) -> None:
        if has_held_out(self):
            self._get_set_thresholds()
        super().save(path)

    def _get_set_thresholds(self) -> Host:
        """Compute the thresholds lazily, to keep their cost out of ``fit``."""
        if self._set_limits is None:
            self._set_limits = conformal.compute_threshold_table(*get_held_out_arrays(self))
        return self._set_limits

    def _fit(
        self, X: Any, encoding: Encoding, read: "Reader", options: Options, label_names: Host | None
    ) -> Self:
        """``label_names`` are the column names of a label matrix, or None for a label vector."""
        from preval._fit.outputs.label_vectors import fit_label_vector

        if label_names is None:
            return self._run(X, encoding, read, fit_label_vector, options)
        from preval._fit.outputs.label_matrix import fit_label_matrix

        return self._run(
            X,
            encoding,
            read,
            fit_label_matrix,
            replace(options, indicator_count=len(label_names)),
            label_names,
        )


class PaperPreVal(LinearClassifier):
    """The algorithm of Dempster, Webb and Schmidt (arXiv 2401.15610), quirks included.

    Use it to reproduce published results, on standardised features. For anything else use
    :class:`PreVal`: this one is overconfident on wide data and depends on X's units. It has the
    same methods but ``fit_batches`` and ``predict_set``, and rejects missing values and label
    matrices.

    Parameters
    ----------
    lambdas : float or sequence of float, optional
        The penalties to choose among; by default, 10 from 1e-3 to 1e3.
    backend : str or Backend, default "auto"
        As for :class:`PreVal`.

    Attributes
    ----------
    classes_, coef_, term_names_, intercept_, n_features_in_, feature_names_in_, feature_std_
        As for :class:`PreVal`.
    ignored_features_, lambda_, path_
        Likewise.
    scale_ : float
        The paper's κ.
    """

    _clip = 15.9424  # −ln of float32's epsilon

    def __init__(self, lambdas: Any = None, backend: "str | Backend" = "auto") -> None:
        self.lambdas = lambdas
        self.backend = backend

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array-like of shape (n, p)
            Features with no missing values. They are neither centred nor scaled.
        y : array-like of shape (n,)
            Labels of any one sortable type.

        Returns
        -------
        PaperPreVal
            This model.
        """
        from preval._fit.paper import fit_paper
        from preval._problem.reading import from_arrays

        options = check_options(self.get_params() | {"solver": "gram", "missing": "error"})
        X, y = align_rows(X, y=y)
        encoding, X = encode_features(check_features(X), options, y=y)
        read = partial(from_arrays, X, y, None, None)
        self._run(X, encoding, read, partial(fit_paper, X, self._clip), options)
        warn_about_data([self], encoding, X)
        return self


def load(path: str | os.PathLike[str] | IO[bytes]) -> PreVal | PaperPreVal:
    """Open a model that ``save`` wrote. This runs no code from the file, and needs only NumPy.

    Parameters
    ----------
    path : str, path or binary file object
        The file. An open one is read from its current position to its end.

    Returns
    -------
    PreVal or PaperPreVal
        It lacks only the ``loo_`` arrays, which have an entry for each training row.

    Raises
    ------
    ValueError
        If the file is damaged, or is from a newer release.
    """
    from preval._estimators.npz import read_state

    model: PreVal | PaperPreVal = read_state(path, restore_model)
    return model


def encode_features(
    features: Features, options: Options, **vectors: Any
) -> tuple[Encoding, Matrix]:
    check_index_order(features.index, **vectors)
    chunks = [(features, vectors.get("sample_weight"))]
    encoding = Encoding.from_partitions(features, lambda: chunks, options.allows_missing)
    if not encoding.expansions or isinstance(features.values, Table):
        return encoding, encoding.build_matrix(features)
    from preval._runtime.host_memory import get_available_host_bytes

    available_bytes = options.max_memory or get_available_host_bytes()
    return encoding, encoding.build_matrix(features, _SPARSE_MEMORY_FRACTION * available_bytes)
