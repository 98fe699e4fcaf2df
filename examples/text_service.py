"""From Reuters stories to a model that answers over HTTP on this machine."""

import json
from threading import Thread
from urllib.request import ProxyHandler, build_opener
from wsgiref.simple_server import make_server

from public_data import load_corpus
from sklearn.feature_extraction.text import HashingVectorizer

import preval
from preval import PreVal, plot

vectorizer = HashingVectorizer(alternate_sign=False, stop_words="english")
stories, topics = load_corpus("reuters-r8-train")
model = PreVal().fit(vectorizer.transform(stories), topics)

new_stories, new_topics = load_corpus("reuters-r8-test")
X_test = vectorizer.transform(new_stories)
print(f"estimated accuracy {model.loo_accuracy_:.3f}")
print(f"test accuracy {model.score(X_test, new_topics):.3f}")
plot.confusion(model, X_test, new_topics).figure.savefig("text_service.png", dpi=90)

model.save("topics.npz")
loaded = preval.load("topics.npz")


def app(environ, start_response):
    story = environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"])).decode()
    proba = loaded.predict_proba(vectorizer.transform([story]))[0]
    response = {"topic": loaded.classes_[proba.argmax()], "probability": round(proba.max(), 3)}
    start_response("200 OK", [("Content-Type", "application/json")])
    return [json.dumps(response).encode()]


with make_server("127.0.0.1", 0, app) as server:
    Thread(target=server.handle_request).start()
    client = build_opener(ProxyHandler({}))  # bypass any proxy, since the server is local
    story = b"opec ministers agree to cut oil output by a million barrels a day"
    print(client.open(f"http://127.0.0.1:{server.server_port}", story).read().decode())
