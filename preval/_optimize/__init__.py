"""Minimizers for a batch of independent problems."""
