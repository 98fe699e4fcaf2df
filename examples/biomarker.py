"""Do 76 genes predict a breast tumour's receptor status, beyond size, grade and age?"""

import pandas as pd
from matplotlib import pyplot
from public_data import load_breast_tumors

from preval import PreVal, evidence, plot

tumors, _ = load_breast_tumors()
y, patient = tumors.pop("er"), tumors.index
clinical = ["age", "size", "grade"]
genes = tumors.drop(columns=clinical)

report = evidence.evaluate(PreVal(unpenalized=clinical), tumors, y, groups=patient)
print(report)

added = evidence.added_value(PreVal(), genes, y, covariates=tumors[clinical], groups=patient)
print(added)

sparse_model = PreVal(unpenalized=clinical, max_features=5).fit(tumors, y, groups=patient)
importances = pd.Series(sparse_model.feature_importances_, tumors.columns)
print(importances[importances > 0].round(2).to_dict())
print(f"held-out accuracy {sparse_model.loo_accuracy_:.2f}")

figure, axes = pyplot.subplots(1, 3, figsize=(13, 4), layout="constrained")
plot.roc(report, ax=axes[0])
plot.permutation_null(added, ax=axes[1])
plot.top_features(sparse_model, count=8, ax=axes[2])
figure.savefig("biomarker.png", dpi=90)
