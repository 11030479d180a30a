"""The first stage of a run: stores what the target generates, until there is enough or the time is up."""

from contextlib import ExitStack

from tokenleap.errors import TokenleapError
from tokenleap.reporting import log, progress
from tokenleap.training.data.dataset import Dataset, Sample
from tokenleap.training.data.generator import DataGenerator
from tokenleap.training.run_folder import SAVE_SECONDS, RunFolder

_SHARD_BYTES = 1 << 26


def collect(
    generator: DataGenerator,
    folder: RunFolder,
    data: Dataset,
    *,
    until: float,
    max_tokens: float,
    token_bytes: int,
    seed: int,
) -> None:
    """Adds samples to `data` until it has `max_tokens`, or `folder.seconds` reaches `until`.

    It continues past either limit until the training split and the held-out split each have a sample.
    """
    splits = {split for split in (False, True) if data.indices(held_out=split)}
    unsaved: list[Sample] = []
    tokens, saved, shown = data.num_tokens, folder.seconds, 0.0

    def flush() -> None:
        if unsaved:
            data.add(unsaved)
            unsaved.clear()
        folder.save()

    with progress("generating training text with the target", 1) as advance, ExitStack() as stack:
        stack.callback(flush)
        for finished in generator.passes(len(data), seed):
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
    folder.generating = False
    folder.save()
    log.info(
        "%s tokens in %s sequences, of which %d are held out",
        f"{data.num_tokens:,}",
        f"{len(data):,}",
        len(data.indices(held_out=True)),
    )
