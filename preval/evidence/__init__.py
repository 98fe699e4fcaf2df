"""Cross-validation with confidence intervals, significance tests, and label error detection."""

from preval.evidence._added_value import AddedValue, added_value
from preval.evidence._evaluate import evaluate
from preval.evidence._evaluation import ClassResult, Evaluation
from preval.evidence._intervals import Metric
from preval.evidence._label_issues import LabelIssues, label_issues
from preval.evidence._permutation import PermutationTest, permutation_test

__all__ = [
    "AddedValue",
    "ClassResult",
    "Evaluation",
    "LabelIssues",
    "Metric",
    "PermutationTest",
    "added_value",
    "evaluate",
    "label_issues",
    "permutation_test",
]
