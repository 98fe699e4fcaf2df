"""A wide table with names, groups and plots: the type of an arrowhead from its outline.

Each outline gives three overlapping arcs. They are dependent, so they must be held out together.
Writes arrowheads.png to the current directory.
"""

import numpy as np
import pandas as pd
from aeon.datasets import load_arrow_head
from matplotlib import pyplot

from preval import PreVal, plot


def load_features(split):
    contours, labels = load_arrow_head(split=split)
    arcs = np.concatenate([contours[:, 0, start : start + 245] for start in (0, 3, 6)])
    radii = pd.DataFrame(arcs).add_prefix("radius ")
    spectrum = pd.DataFrame(np.abs(np.fft.rfft(arcs))).add_prefix("harmonic ")
    return radii.join(spectrum), np.tile(labels, 3), np.tile(np.arange(len(labels)), 3)


X, y, arrowhead_ids = load_features("train")
X_test, y_test, _ = load_features("test")
for title, groups in (("without groups", None), ("with groups", arrowhead_ids)):
    model = PreVal().fit(X, y, groups=groups)
    print(
        f"{title}: estimated accuracy {model.loo_accuracy_:.2f}, "
        f"on new outlines {model.score(X_test, y_test):.2f}"
    )

figure, axes = pyplot.subplots(1, 3, figsize=(15, 4.8), layout="constrained")
plot.reliability(model, ax=axes[0])
plot.lambda_path(model, ax=axes[1])
plot.top_features(model, ax=axes[2])
figure.savefig("arrowheads.png")
