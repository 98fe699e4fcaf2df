"""Get a fitted model's held-out probabilities, or raise if it has none."""

from typing import Any

import numpy as np

from preval._utils.types import Host


def has_held_out(model: Any) -> bool:
    return "loo_proba_" in vars(model) and not np.isnan(model.loo_log_loss_)


def get_scored_row_indices(model: Any) -> Host:
    """Return the indices of the rows that the held-out arrays describe."""
    rows = model.loo_rows_
    return np.arange(len(model.loo_weights_)) if rows is None else np.asarray(rows)


def get_held_out_arrays(model: Any) -> tuple[Host, Host, Host]:
    """Return the training rows' probabilities, labels and weights."""
    if not hasattr(model, "_check_fitted"):
        raise TypeError(f"model must be a PreVal, not {type(model).__name__}.")
    model._check_fitted()
    if not has_held_out(model):
        raise ValueError(
            "This model has no leave-one-out probabilities. "
            + (
                "Its classes are single rows, or lie within one group each."
                if "loo_proba_" in vars(model)
                else "Only a PreVal has them, and a saved one keeps none."
            )
        )
    return model.loo_proba_, model.loo_labels_, model.loo_weights_
