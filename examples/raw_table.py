"""Credit applications with missing values and categories: fit, save, load, and export to ONNX."""

import numpy as np
from matplotlib import pyplot
from onnxruntime import InferenceSession
from public_data import load_r_table
from skl2onnx import to_onnx
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler

import preval
from preval import PreVal, plot

table, status = load_r_table("modeldata/credit_data", "Status")
X, X_test, y, y_test = train_test_split(table, status, random_state=0)

model = PreVal().fit(X, y)
print([name for name in model.term_names_ if name.startswith(("Job", "Income"))])
print(f"accuracy {model.score(X_test, y_test):.2f}")

model.save("credit.npz")
loaded = preval.load("credit.npz")

text_columns = X.select_dtypes(exclude="number").columns
rows = X_test.fillna(dict.fromkeys(text_columns, "")).astype(dict.fromkeys(text_columns, object))
graph = to_onnx(loaded, rows[:1], options={"zipmap": False})
session = InferenceSession(graph.SerializeToString())
labels, proba = session.run(None, {name: rows[[name]].to_numpy() for name in rows})
print("ONNX agrees:", np.allclose(proba, model.predict_proba(X_test)))

X_numeric = X[["Seniority", "Age", "Amount", "Price"]].to_numpy(np.float32)
pipeline = make_pipeline(MaxAbsScaler(), PreVal()).fit(X_numeric, y)
graph = to_onnx(pipeline, X_numeric[:1], options={"zipmap": False})
labels, proba = InferenceSession(graph.SerializeToString()).run(None, {"X": X_numeric})
print("and for a pipeline:", np.allclose(proba, pipeline.predict_proba(X_numeric), atol=1e-5))

figure, axes = pyplot.subplots(1, 2, figsize=(11, 4.5), layout="constrained")
plot.top_features(model, ax=axes[0])
plot.reliability(model, X=X_test, y=y_test, ax=axes[1])
figure.savefig("raw_table.png", dpi=90)
