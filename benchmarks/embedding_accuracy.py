"""Compares three real models with sentence-transformers, at each quantisation.

    python benchmarks/embedding_accuracy.py

The texts are 50 passages from the manual, and the first one to eight words of 400 others. Short texts lose the most.
"""

import numpy as np
from embedding import passages
from sentence_transformers import CrossEncoder, SentenceTransformer

from tokenleap import Embedder

EMBEDDERS = ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2")
RERANKER, QUERY = "cross-encoder/ms-marco-MiniLM-L6-v2", "How does a draft make decoding faster?"
QUANTS = ("none", "q8_0", "q4_0")


def main() -> None:
    references = {name: SentenceTransformer(name, device="cpu") for name in EMBEDDERS}
    found = passages(450, references[EMBEDDERS[0]])
    texts = found[:50] + [" ".join(text.split()[: 1 + index % 8]) for index, text in enumerate(found[50:])]
    for name, reference in references.items():
        expected = reference.encode(texts, normalize_embeddings=True).astype(np.float64)
        for quant in QUANTS:
            cosines = (Embedder.load(name, quant=quant).embed(texts, normalize=True) * expected).sum(1)
            print(f"{name}, {quant}: cosine mean {cosines.mean():.6f}, least {cosines.min():.6f}", flush=True)
    expected = CrossEncoder(RERANKER, device="cpu").predict([(QUERY, text) for text in texts])
    print(f"{RERANKER}: logits from {expected.min():.1f} to {expected.max():.1f}")
    for quant in QUANTS:
        errors = abs(
            [each.score for each in sorted(Embedder.load(RERANKER, quant=quant).rerank(QUERY, texts))] - expected
        )
        print(f"{RERANKER}, {quant}: error mean {errors.mean():.2g}, most {errors.max():.2g}", flush=True)


if __name__ == "__main__":
    main()
