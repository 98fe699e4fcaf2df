"""The real data sets of the benchmark, by kind. None was added or dropped for its result."""

import sys
from functools import partial
from pathlib import Path

from sklearn.datasets import load_breast_cancer, load_digits

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
import public_data as data
from public_data.embedding import embed_texts

_EMBEDDED_TEXT_COUNT = 4000  # texts from each corpus, which keeps the first run to a few minutes


def embed_sample(texts, labels):
    texts, labels = data.sample_rows(texts, labels, _EMBEDDED_TEXT_COUNT)
    return embed_texts(texts), labels


def load_film_ratings():
    films, genres = data.sample_rows(*data.load_film_genres(), 15_000)
    return films.drop(columns="title"), genres


def load_film_titles():
    films, genres = data.load_film_genres()
    return embed_sample(films.title.astype(str), genres)


def create_table_loader(*arguments):
    return partial(data.load_r_table, *arguments)


_TIME_SERIES_NAMES = [
    "ACSF1",
    "ArrowHead",
    "BasicMotions",
    "GunPoint",
    "ItalyPowerDemand",
    "OSULeaf",
]

DATASETS = {
    "Omics": {
        "Leukaemia": data.load_leukemia,
        "Medulloblastoma": data.load_medulloblastoma,
        "Childhood tumours": data.load_childhood_tumors,
        "Cancer cell lines": data.load_cancer_cell_lines,
        "Tissues": create_table_loader("dslabs/tissue_gene_expression", "y"),
        "Blood cells": data.load_blood_cells,
        "Spinal fluid proteins": create_table_loader("modeldata/ad_data", "Class"),
        "Breast tumours": data.load_breast_tumors,
    },
    "Time series": {name: partial(data.load_time_series, name) for name in _TIME_SERIES_NAMES},
    "Embeddings": {
        "Embedded newsgroups": lambda: embed_sample(*data.load_corpus("20newsgroups-test")),
        "Embedded Reuters R8": lambda: embed_sample(*data.load_corpus("reuters-r8-train")),
        "Embedded film snippets": lambda: embed_sample(*data.load_film_snippets()),
        "Embedded tweets": lambda: embed_sample(*data.load_tweets()),
    },
    "Text": {
        "Reuters R8": partial(data.load_corpus, "reuters-r8-train"),
        "Film snippets": data.load_film_snippets,
        "Tweets": data.load_tweets,
        "Book excerpts": partial(data.load_corpus, "book-excerpts"),
    },
    "Tables": {
        "Breast biopsies": partial(load_breast_cancer, return_X_y=True),
        "Digits": partial(load_digits, return_X_y=True),
        "Credit": create_table_loader("modeldata/credit_data", "Status"),
        "Loans": create_table_loader("modeldata/lending_club", "Class"),
        "Compute jobs": create_table_loader("modeldata/hpc_data", "class"),
        "Cell images": create_table_loader("modeldata/cells", "class", ["case"]),
    },
    "Label matrices": {
        "Yeast genes": data.load_yeast_genes,
        "Genres from ratings": load_film_ratings,
        "Genres from embedded titles": load_film_titles,
    },
}
