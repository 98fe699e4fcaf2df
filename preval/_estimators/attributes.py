"""Convert a fit's result to an estimator's fitted attributes."""

from typing import TYPE_CHECKING, Any

import numpy as np

from preval._estimators.terms import Imputation, Terms
from preval._inputs.encoding import Encoding
from preval._inputs.tables.expansions import serialize_expansions
from preval._inputs.tables.levels import Levels
from preval._utils.types import Host

if TYPE_CHECKING:
    from preval._fit.outputs.model import FittedModel

_MAX_FLOAT32_LOGIT_ERROR = 1e-4  # changes a probability by at most a few parts in 100,000
_MAX_FLOAT32_MAGNITUDE = 1e30  # low enough that the sum of products does not overflow


def build_fitted_attributes(model: "FittedModel", encoding: Encoding) -> dict[str, Any]:
    """Private attributes use built-in and NumPy types, so that pickles name no private class."""
    fit, columns = model.fit, encoding.columns
    label_types, imputation = set(map(type, columns or ())), None
    coef, intercept = _expand_to_all_columns(model.coef, model.nonempty_columns), model.intercept
    means = _expand_to_all_columns(
        model.feature_mean if fit.means is None else fit.means, model.nonempty_columns
    )
    stds = _expand_to_all_columns(model.feature_std, model.nonempty_columns)
    if encoding.expansions:
        coef, intercept = _center_level_effects(coef, intercept, means, encoding)
    if encoding.allow_missing:
        imputation = (
            means[: len(means) - len(model.indicator_columns)],
            model.indicator_columns,
            model.incomplete_columns,
        )
    attributes: dict[str, Any] = {
        "classes_": model.classes,
        "coef_": coef,
        "intercept_": intercept,
        "n_features_in_": encoding.width,
        "feature_std_": stds,
        "feature_importances_": _compute_column_importances(
            coef, stds, means, encoding, model.indicator_columns
        ),
        "lambda_": fit.penalty,
        "scale_": fit.scale,
        "path_": fit.path,
        "_columns": columns if label_types == {str} else to_builtin_labels(columns),
        "_expansions": serialize_expansions(encoding.expansions),
        "_filling": imputation,
        "_is_multilabel": False,
        "_float32_is_safe": _is_float32_safe(
            model.coef, np.abs(model.feature_mean) + model.feature_std
        ),
    }
    empty_columns = Terms(encoding, imputation and Imputation(*imputation)).find_empty_columns(stds)
    reasons = dict.fromkeys(empty_columns, "every value is missing or 0")
    reasons |= encoding.diagnostics.ignored_columns
    attributes["ignored_features_"] = {
        attributes["_columns"][index] if columns else index: reasons[index]
        for index in sorted(reasons)
    }
    if columns and all(issubclass(label_type, str) for label_type in label_types):
        attributes["feature_names_in_"] = np.fromiter(attributes["_columns"], object, len(columns))
    if model.held_out is not None:
        attributes |= {f"loo_{name}_": value for name, value in model.held_out._asdict().items()}
        attributes |= {"logistic_share_": fit.logistic_share, "solver_": fit.solver}
        attributes["_set_limits"] = None
    return attributes


def to_builtin_labels(columns: list[Any] | None) -> list[Any] | None:
    """Convert column labels to ``str`` or ``int``, which unpickle without pandas."""
    if columns is None or set(map(type, columns)) <= {str, int}:
        return columns
    return [label if type(label) is int else str(label) for label in columns]


def compute_term_importances(coef: Host, stds: Host) -> Host:
    """Return the standard deviation of each term's contribution to a class's logit."""
    magnitudes = (
        np.abs(coef[0])
        if len(coef) == 1
        else np.sqrt(np.einsum("kp,kp->p", coef, coef) / len(coef))
    )
    return np.asarray(magnitudes * stds)


def _compute_column_importances(
    coef: Host, stds: Host, means: Host, encoding: Encoding, indicator_columns: Host
) -> Host:
    """Treat a column's terms as uncorrelated, except levels, which are mutually exclusive."""
    if not encoding.expansions and not len(indicator_columns):
        return compute_term_importances(coef, stds)
    starts, variances = encoding.get_term_starts(), compute_term_importances(coef, stds) ** 2
    source_column_indices = encoding.find_source_columns(
        np.append(np.arange(starts[-1]), indicator_columns)
    )
    variances = np.bincount(source_column_indices, variances, encoding.width)
    for column_index, levels in encoding.expansions.items():
        if isinstance(levels, Levels):
            terms = slice(*starts[column_index : column_index + 2])
            effects, frequencies = coef[:, terms], means[terms]
            mean_effects = (effects * frequencies).sum(axis=1)
            logit_variances = (effects**2 * frequencies).sum(axis=1) - mean_effects**2
            variances[column_index] = max(logit_variances.mean(), 0)
    return np.sqrt(variances)


def _center_level_effects(
    coef: Host, intercept: Host, means: Host, encoding: Encoding
) -> tuple[Host, Host]:
    """Move each categorical column's mean effect to the intercept.

    Each row has exactly one level, so predictions are unchanged. Unseen levels get the mean effect.
    """
    coef, intercept, starts = coef.copy(order="K"), intercept.copy(), encoding.get_term_starts()
    for column_index, levels in encoding.expansions.items():
        terms = slice(*starts[column_index : column_index + 2])
        if isinstance(levels, Levels) and means[terms].sum() > 0:
            effect = np.average(coef[:, terms], axis=1, weights=means[terms])
            coef[:, terms] -= effect[:, None]
            intercept += effect
    return coef, intercept


def _expand_to_all_columns(values: Host, is_used: Host | None) -> Host:
    """Insert zeros for unused columns. The result is column-major, as sparse products require."""
    if is_used is None:
        return values
    expanded = np.zeros((len(is_used), *values.shape[:-1]))
    expanded[is_used] = values.T
    return expanded.T


def _is_float32_safe(coef: Host, feature_magnitudes: Host) -> bool:
    """Return whether float32 logits are free of catastrophic cancellation and of overflow."""
    magnitudes = np.abs(coef)
    error = np.einsum("kp,p->k", magnitudes, feature_magnitudes).max() * np.finfo(np.float32).eps
    return bool(
        error < _MAX_FLOAT32_LOGIT_ERROR
        and max(magnitudes.max(), feature_magnitudes.max()) < _MAX_FLOAT32_MAGNITUDE
    )
