"""The first stage of a run: stores what the target generates, until there is enough or the time is up."""

import random
from contextlib import ExitStack

from tokenleap.errors import TokenleapError
from tokenleap.training.data.dataset import Dataset, Sample
from tokenleap.training.data.generator import DataGenerator
from tokenleap.training.data.prompts import task_indices
from tokenleap.training.ranks import Ranks
from tokenleap.training.run_folder import SAVE_SECONDS, RunFolder

_SHARD_BYTES = 1 << 26


def collect(
    generator: DataGenerator,
    folder: RunFolder,
    data: Dataset,
    ranks: Ranks,
    *,
    until: float,
    max_tokens: float,
    token_bytes: int,
    seed: int,
) -> None:
    """Adds samples to `data` until it has this rank's share of `max_tokens`, or `folder.seconds` reaches `until`.

    The leader continues past either limit until the training split and the held-out split each have a sample.
    """
    splits = {split for split in (False, True) if data.indices(held_out=split) or not ranks.leads}
    max_tokens = data.num_tokens + (max_tokens - data.num_tokens) / ranks.size
    # The held-out prompts come first, and a kill may have lost them all.
    indices = task_indices(len(data) if data.indices(held_out=True) else 0, ranks)
    rng = random.Random(f"{seed} {len(data)}" + ranks.seed_suffix)
    unsaved: list[Sample] = []
    tokens, saved, shown = data.num_tokens, folder.seconds, 0.0

    def flush() -> None:
        if unsaved:
            data.add(unsaved)
            unsaved.clear()
        folder.save()

    with ranks.progress("generating training text with the target") as advance, ExitStack() as stack:
        stack.callback(flush)
        for finished in generator.passes(indices, rng):
            unsaved += finished
            splits |= {sample.held_out for sample in finished}
            tokens += sum(len(sample.tokens) for sample in finished)
            fraction = max(folder.seconds / until, (tokens + generator.tokens_in_flight) / max_tokens)
            advance(min(fraction, 1) - shown)
            shown = min(fraction, 1)
            if fraction >= 1 and splits | generator.splits_in_flight == {False, True}:
                unsaved += generator.unfinished()
                break
            if fraction >= 1 and generator.num_started > 20 * len(data) + 20 * len(unsaved) + 1000:
                raise TokenleapError(
                    "the target's answers are empty, so there is nothing to train on; use other prompts"
                )
            if (tokens - data.num_tokens) * token_bytes > _SHARD_BYTES or folder.seconds > saved + SAVE_SECONDS:
                flush()
                saved = folder.seconds
