"""Embedding and reranking models: networks that read whole texts, with no cache."""
