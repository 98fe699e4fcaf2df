"""Logistic regression as a candidate, which removes the bias of least squares on tall data."""
