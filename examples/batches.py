"""A linear probe on features that are computed batch by batch, and never all held at once."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from preval import PreVal

images, test_images, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
projection = np.random.default_rng(0).normal(size=(64, 512))


def encode_images(images):
    """Apply a random layer, as a substitute for a pretrained network."""
    return np.maximum((images - 8) @ projection, 0)


class EncodedBatches:
    """Unlike a generator, this can be iterated more than once."""

    def __iter__(self):
        for start in range(0, len(images), 128):
            yield encode_images(images[start : start + 128]), y[start : start + 128]


model = PreVal().fit_batches(EncodedBatches())
print(f"accuracy {model.score(encode_images(test_images), y_test):.2f}")
