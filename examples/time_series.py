"""MiniRocket features in a pipeline: the species of a leaf from its outline."""

from aeon.datasets import load_classification
from aeon.transformations.collection.convolution_based import MiniRocket
from matplotlib import pyplot
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline

from preval import PreVal, plot

series, y = load_classification("OSULeaf", split="train")
pipeline = make_pipeline(MiniRocket(random_state=0), PreVal()).fit(series, y)
rocket, model = pipeline[0], pipeline[-1]
print(f"estimated accuracy {model.loo_accuracy_:.2f}, log-loss {model.loo_log_loss_:.2f}")

new_series, y_test = load_classification("OSULeaf", split="test")
proba = pipeline.predict_proba(new_series)
accuracy = pipeline.score(new_series, y_test)
print(f"test accuracy {accuracy:.2f}, log-loss {log_loss(y_test, proba):.2f}")

figure, axes = pyplot.subplots(1, 3, figsize=(13, 4), layout="constrained")
for index, species in enumerate(model.classes_):
    axes[0].plot(series[y == species][0, 0] + 4 * index)
axes[0].set(xlabel="Position on the outline", ylabel="Species")
axes[0].set_yticks(range(0, 4 * len(model.classes_), 4), model.classes_)
plot.lambda_path(model, X=rocket.transform(series), y=y, ax=axes[1])
plot.confusion(model, rocket.transform(new_series), y_test, ax=axes[2])
figure.savefig("time_series.png", dpi=90)
