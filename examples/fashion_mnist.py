"""Reproduce the paper's Fashion-MNIST result: error 0.1876 and log-loss 0.605.

The data is by Xiao, Rasul and Vollgraf: https://github.com/zalandoresearch/fashion-mnist
"""

import argparse
import gzip
from pathlib import Path

import numpy as np

from preval import PaperPreVal, PreVal

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "data_directory", type=Path, help="contains the four *-ubyte files, gzipped or not"
)
data_directory = parser.parse_args().data_directory


def read_idx_file(name, header_bytes):
    if (data_directory / name).is_file():
        content = (data_directory / name).read_bytes()
    elif (data_directory / f"{name}.gz").is_file():
        content = gzip.decompress((data_directory / f"{name}.gz").read_bytes())
    else:
        parser.error(f"{data_directory} has neither {name} nor {name}.gz")
    return np.frombuffer(content, np.uint8, offset=header_bytes)


y, y_test = (read_idx_file(f"{split}-labels-idx1-ubyte", 8) for split in ("train", "t10k"))
X = read_idx_file("train-images-idx3-ubyte", 16).reshape(len(y), -1)
X_test = read_idx_file("t10k-images-idx3-ubyte", 16).reshape(len(y_test), -1)
mean, std = X.mean(axis=0), X.std(axis=0).clip(min=1e-6)
X, X_test = (X - mean) / std, (X_test - mean) / std

for model in (PaperPreVal(), PreVal()):
    log_proba = model.fit(X, y).predict_log_proba(X_test)
    loss = -log_proba[np.arange(len(y_test)), y_test].mean()
    print(
        f"{type(model).__name__}: error {1 - model.score(X_test, y_test):.4f}, log-loss {loss:.3f}"
    )
