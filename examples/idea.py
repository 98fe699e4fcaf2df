"""Draw why held-out scores are needed, on two kinds of T cell and 765 genes."""

import numpy as np
from matplotlib import pyplot
from public_data import load_blood_cells
from scipy.special import expit, logit

from preval import PreVal

X, y = load_blood_cells()
is_t_cell = y.str.startswith("CD8+").to_numpy()
X, y = X[is_t_cell], y[is_t_cell].to_numpy(str)
model = PreVal().fit(X, y)
print(f"{len(y)} cells, held-out accuracy {model.loo_accuracy_:.2f}")

panels = {
    "Scored by the model that learnt them": model.decision_function(X),
    "Each scored by a model without it": logit(model.loo_proba_[:, 1]),
}
figure, axes = pyplot.subplots(
    1, 2, figsize=(10, 3.4), sharex=True, sharey=True, layout="constrained"
)
jitter = np.random.default_rng(0).uniform(-0.06, 0.06, len(y))
for ax, (title, scores) in zip(axes, panels.items(), strict=True):
    for index, label in enumerate(model.classes_):
        ax.scatter(scores[y == label], index + jitter[y == label], 14, label=label)
    ax.set(title=title, xlabel="Ridge score, in log-odds")
grid = np.linspace(*axes[1].get_xlim())
axes[1].plot(grid, expit(grid), "k", label="Fitted probability")
axes[1].legend(loc="center right", fontsize="small")
axes[0].set_ylabel("Class, or its probability")
figure.savefig("idea.png", dpi=90)
