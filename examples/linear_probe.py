"""A linear probe on sentence embeddings of newsgroup posts, and of film titles."""

import numpy as np
from matplotlib import pyplot
from public_data import load_corpus, load_film_genres, sample_rows
from public_data.embedding import embed_texts

from preval import PreVal, evidence, plot

posts, topics = sample_rows(*load_corpus("20newsgroups-test"), 4000)
vectors, topics = embed_texts(posts), topics.to_numpy(str)
X, y, X_test, y_test = vectors[:3000], topics[:3000], vectors[3000:], topics[3000:]

figure, axes = pyplot.subplots(1, 2, figsize=(10, 4), layout="constrained")
shots, estimated, test_accuracies = [2, 4, 8, 16, 32, 64], [], []
for count in shots:
    row_indices = np.concatenate([np.flatnonzero(y == topic)[:count] for topic in np.unique(y)])
    probe = PreVal().fit(X[row_indices], y[row_indices])
    estimated.append(probe.loo_accuracy_)
    test_accuracies.append(probe.score(X_test, y_test))
axes[0].plot(shots, estimated, "o--", label="loo_accuracy_")
axes[0].plot(shots, test_accuracies, "o-", label="On new posts")
axes[0].set(xscale="log", xlabel="Posts for each topic", ylabel="Accuracy")
axes[0].set_xticks(shots, shots)
axes[0].minorticks_off()
axes[0].legend()

model = PreVal().fit(X, y)
sets = model.predict_set(X_test, coverage=0.9)
covered = sets[model.classes_ == y_test[:, None]].mean()
print(f"the sets hold {sets.sum(axis=1).mean():.1f} of 20 topics, and cover {covered:.0%}")
plot.reliability(model, X=X_test, y=y_test, ax=axes[1])

noisy = y.copy()
noisy[:150] = np.random.default_rng(0).permutation(noisy[:150])
issues = evidence.label_issues(PreVal().fit(X, noisy))
print(f"{(noisy != y)[issues.rows[:100]].sum()} of the first 100 issues are labels that we changed")

films, genres = load_film_genres()
titles, genres = sample_rows(films.title.astype(str), genres, 4000)
tagger = PreVal().fit(embed_texts(titles), genres)
proba = tagger.predict_proba(embed_texts(["Bugs Bunny Goes Fishing"]))[0]
print(dict(zip(tagger.classes_.tolist(), proba.round(2).tolist(), strict=True)))

print(f"accuracy {model.score(X_test, y_test):.2f}")
figure.savefig("linear_probe.png", dpi=90)
