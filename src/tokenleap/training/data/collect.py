"""The first part of a run: stores what the target writes, until there is enough or its time is up."""

from contextlib import ExitStack

from tokenleap.errors import TokenleapError
from tokenleap.reporting import log, progress
from tokenleap.training.data.dataset import Dataset, Sample
from tokenleap.training.data.generator import Writer
from tokenleap.training.run_folder import SAVE_SECONDS, RunFolder

_SHARD_BYTES = 1 << 26


def collect(
    writer: Writer, folder: RunFolder, data: Dataset, *, until: float, max_tokens: float, token_bytes: int, seed: int
) -> None:
    """`until` is in the run's seconds. It goes on beyond either limit until some text is held out and some is not."""
    kinds = {kind for kind in (False, True) if data.numbers(held_out=kind)}
    waiting: list[Sample] = []
    tokens, saved, shown = data.num_tokens, folder.seconds, 0.0

    def flush() -> None:
        if waiting:
            data.add(waiting)
            waiting.clear()
        folder.save()

    with progress("the target is writing text to learn from", 1) as advance, ExitStack() as stack:
        stack.callback(flush)
        for done in writer.passes(len(data), seed):
            waiting += done
            kinds |= {sample.held_out for sample in done}
            tokens += sum(len(sample.tokens) for sample in done)
            share = max(folder.seconds / until, (tokens + writer.tokens_under_way) / max_tokens)
            advance(min(share, 1) - shown)
            shown = min(share, 1)
            if share >= 1 and kinds | writer.kinds_under_way == {False, True}:
                waiting += writer.unfinished()
                break
            if share >= 1 and writer.num_started > 20 * len(data) + 20 * len(waiting) + 1000:
                raise TokenleapError("the target gives no answers to learn from; give it other prompts")
            if (tokens - data.num_tokens) * token_bytes > _SHARD_BYTES or folder.seconds > saved + SAVE_SECONDS:
                flush()
                saved = folder.seconds
    folder.writing = False
    folder.save()
    log.info(
        "%s tokens in %s sequences, of which %d are held out",
        f"{data.num_tokens:,}",
        f"{len(data):,}",
        len(data.numbers(held_out=True)),
    )
