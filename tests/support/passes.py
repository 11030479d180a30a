"""Runs a model's passes directly, below the engine."""

import numpy as np

from tokenleap.models.runner import ModelRunner, SequenceInput


class Sequence:
    """A runner with one cache."""

    def __init__(self, model, threads=1, capture=(), slots=1100, max_pending=None):
        self.runner = ModelRunner(model.network, model.backend.runtime(threads), capture)
        self.cache = self.runner.new_cache(slots, max_pending)

    def pend(self, tokens, parents):
        """Runs the tokens as pending nodes. Returns their logits, and keeps the captured hidden states in `states`."""
        result = self.runner.run([SequenceInput(self.cache, tokens, parents, len(tokens))])
        self.states = {index: np.array(self.runner.runtime.to_numpy(s)) for index, s in result.states.items()}
        return np.array(self.runner.runtime.to_numpy(result.logits))

    def feed(self, tokens, chunk=64):
        """Commits the tokens, and returns each one's logits."""
        logits = []
        for start in range(0, len(tokens), chunk):
            piece = tokens[start : start + chunk]
            logits.append(self.pend(piece, list(range(-1, len(piece) - 1))))
            self.cache.keep(range(len(piece)))
        return np.concatenate(logits)


def logits_of(model, tokens, chunk=64, threads=1):
    return Sequence(model, threads).feed(tokens, chunk)


def path_to(node, parents):
    return [] if node < 0 else [*path_to(parents[node], parents), node]
