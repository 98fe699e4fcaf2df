"""Sentence embeddings from all-MiniLM-L6-v2, run with ONNX Runtime and cached in ``.data/``."""

import hashlib

import numpy as np

from public_data.wheels import CACHE_DIRECTORY

_MODEL, _MAX_TOKENS, _BATCH_SIZE = "Xenova/all-MiniLM-L6-v2", 64, 32


def embed_texts(texts):
    """Return (len(texts), 384) vectors of length 1, each of a text's first 64 tokens."""
    texts = list(texts)
    file = CACHE_DIRECTORY / f"minilm-{hashlib.sha256(repr(texts).encode()).hexdigest()[:16]}.npy"
    if not file.exists():
        CACHE_DIRECTORY.mkdir(exist_ok=True)
        np.save(file, _encode_texts(texts))
    return np.load(file)


def _encode_texts(texts):
    from huggingface_hub import hf_hub_download
    from onnxruntime import InferenceSession
    from tokenizers import Padding, Tokenizer, Truncation

    tokenizer = Tokenizer.from_file(hf_hub_download(_MODEL, "tokenizer.json"))
    tokenizer.truncation, tokenizer.padding = Truncation(_MAX_TOKENS), Padding()
    tokenizer = tokenizer.compile()
    session, batch_vectors = InferenceSession(hf_hub_download(_MODEL, "onnx/model.onnx")), []
    for start in range(0, len(texts), _BATCH_SIZE):
        batch = tokenizer.encode_batch(texts[start : start + _BATCH_SIZE])
        ids, mask = np.array([t.ids for t in batch]), np.array([t.attention_mask for t in batch])
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        batch_vectors.append((session.run(None, inputs)[0] * mask[:, :, None]).sum(axis=1))
    vectors = np.vstack(batch_vectors).astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
