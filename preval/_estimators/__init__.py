"""The estimator classes, with prediction, storage and scikit-learn's protocol."""
