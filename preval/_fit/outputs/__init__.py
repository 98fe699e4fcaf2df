"""Turn fits into the arrays that an estimator stores."""
