"""Unpenalized columns, and supervised selection of columns."""
