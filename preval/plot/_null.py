"""The null distribution of a test."""

from matplotlib.axes import Axes

from preval.evidence import AddedValue, PermutationTest
from preval.plot._axes import create_axes


def permutation_null(test: PermutationTest | AddedValue, ax: Axes | None = None) -> Axes:
    """Draw the null distribution of the test statistic, and its observed value.

    Parameters
    ----------
    test : PermutationTest or AddedValue
        What ``permutation_test`` or ``added_value`` returned.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default, a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    if not isinstance(test, PermutationTest | AddedValue):
        raise TypeError(f"test must be a result of permutation_test, not {type(test).__name__}.")
    is_permuted = isinstance(test, PermutationTest)
    ax = ax or create_axes(5.6, 3.8)
    kind = "permutations" if is_permuted else "draws"
    ax.hist(
        test.null,
        "sqrt",
        histtype="stepfilled",
        color="0.7",
        edgecolor="0.4",
        label=f"{len(test.null):,} {kind}",
    )
    ax.axvline(test.statistic, color="C3", label=f"real labels: {test.statistic:.3f}")
    target = "the labels" if is_permuted else "the covariates' residuals"
    ax.set(xlabel=f"Correlation of held-out scores with {target}", ylabel="Count")
    # A single strong column can decide the test when the all-column statistic is insignificant.
    is_decided_by_best_column = (test.null >= test.statistic).mean() > 2 * test.p_value
    ax.set_title(
        f"p = {test.p_value:.3g}"
        + ", owing to the best single column" * int(is_decided_by_best_column)
    )
    ax.margins(y=0.25)
    ax.legend(fontsize="small", loc="upper left")
    return ax
