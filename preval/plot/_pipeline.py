"""Find the classifier inside a scikit-learn pipeline."""

from typing import Any

from preval._estimators.estimators import PaperPreVal, PreVal
from preval._utils.arrays import is_instance


def split_pipeline(model: Any) -> tuple[list[Any], PreVal | PaperPreVal]:
    """Return the transformers in order, and the final classifier. Pipelines may be nested."""
    transformers = []
    while is_instance(model, "sklearn.pipeline", "Pipeline"):
        *steps, model = (step for _, step in model.steps)
        # A sampler of imbalanced-learn has no transform, and neither has "passthrough".
        transformers += [step for step in steps if hasattr(step, "transform")]
    if not isinstance(model, PreVal | PaperPreVal):
        raise TypeError(
            "model must be a PreVal, a PaperPreVal or a Pipeline that ends in one; "
            f"got {type(model).__name__}."
        )
    return transformers, model


def get_output_names(transformers: list[Any]) -> Any:
    """Return the names of the last transformer's columns, or None if it reports none."""
    names = None
    for step in transformers:
        try:
            names = step.get_feature_names_out(names)
        except AttributeError:  # the step, or a transformer inside it, has no such method
            names = None
    return names
