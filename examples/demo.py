"""PreVal versus tuned logistic regression, on two real problems with more features than rows."""

import time
import warnings

from aeon.datasets import load_arrow_head
from aeon.transformations.collection.convolution_based import MiniRocket
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

from preval import PreVal

warnings.filterwarnings("ignore", category=FutureWarning, module="sklearn")


def compare_models(title, features, X, y, X_test, y_test):
    features = make_pipeline(features, StandardScaler()).fit(X)
    X, X_test = features.transform(X), features.transform(X_test)
    print(f"\n{title}: {len(X)} rows, {X.shape[1]} features")
    print(f"{'':22}{'fit, s':>8}{'log-loss':>10}{'error':>8}")
    PreVal().fit(X, y)  # the first fit compiles the kernels, which are then cached on disk
    logistic = LogisticRegressionCV(scoring="neg_log_loss", max_iter=1000)
    for model in (PreVal(), logistic):
        start = time.perf_counter()
        model.fit(X, y)
        seconds = time.perf_counter() - start
        loss = log_loss(y_test, model.predict_proba(X_test))
        error = (model.predict(X_test) != y_test).mean()
        print(f"{type(model).__name__:22}{seconds:8.3f}{loss:10.3f}{error:8.3f}")


arrowheads = *load_arrow_head(split="train"), *load_arrow_head(split="test")
compare_models("MiniRocket features of arrowhead outlines", MiniRocket(random_state=0), *arrowheads)

pixels, digits = load_digits(return_X_y=True)
X, X_test, y, y_test = train_test_split(pixels - 8, digits, train_size=300, random_state=0)
compare_models("Products of pixel pairs in digits", PolynomialFeatures(), X, y, X_test, y_test)
