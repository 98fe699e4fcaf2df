"""Validate and convert X, y, sample weights, groups and estimator parameters."""
