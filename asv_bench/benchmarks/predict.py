from preval import PreVal

from .data import generate_documents, generate_factor_data, require_backend
from .fit import to_frame


class Predict:
    params = ([1, 100_000], [2, 10], ["float32", "float64", "pandas", "sparse", "cupy"])
    param_names = ("rows", "classes", "form")
    rounds = 1

    def setup(self, row_count, class_count, form):
        if form == "cupy":
            require_backend(form)
        X, y, self.X, _ = generate_factor_data(1000, 200, class_count, n_test=row_count)
        self.model = PreVal().fit(X, y)
        if form == "pandas":
            self.X = to_frame(form, self.X)
        elif form == "sparse":
            self.X = generate_documents(row_count, 200, class_count, word_count=20)[0]
        elif form == "cupy":
            import cupy

            self.X = cupy.asarray(self.X)
        else:
            self.X = self.X.astype(form)

    def time_predict_proba(self, *_):
        float(self.model.predict_proba(self.X)[0, 0])  # synchronizes a GPU
