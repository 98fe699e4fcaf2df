"""The probe of batches.py on a Dask cluster. The workers compute the features and keep them."""

import dask.array as da
import numpy as np
from dask.distributed import Client
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from preval import PreVal


def encode_images(images):
    projection = np.random.default_rng(0).normal(size=(64, 512))
    return da.maximum((da.from_array(images, chunks=(256, 64)) - 8) @ projection, 0)


if __name__ == "__main__":
    images, test_images, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
    with Client(n_workers=2, host="127.0.0.1", dashboard_address="127.0.0.1:0"):
        model = PreVal().fit(encode_images(images), y)
        predictions = model.predict(encode_images(test_images))  # lazy
        print(f"accuracy {(predictions == y_test).mean().compute():.2f}")
