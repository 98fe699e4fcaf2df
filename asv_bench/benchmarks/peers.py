"""The untuned logistic regressions that could be the fastest on a problem."""

from importlib.util import find_spec

from scipy import sparse
from sklearn.linear_model import LogisticRegression

MAX_NEWTON_COEFFICIENTS = 1000  # with more, its Hessian makes it the slowest


def create_untuned_peers(X, y):
    peers = {"L-BFGS": LogisticRegression(max_iter=1000)}
    if sparse.issparse(X):
        return peers
    if X.shape[1] * (y.max() if y.ndim == 1 else 1) < MAX_NEWTON_COEFFICIENTS:
        peers["Newton"] = LogisticRegression(solver="newton-cholesky")
    if find_spec("sklearnex"):  # it has builds only for x86-64
        from sklearnex.linear_model import LogisticRegression as OneDalLogisticRegression

        peers["oneDAL"] = OneDalLogisticRegression(max_iter=1000)
    return peers
