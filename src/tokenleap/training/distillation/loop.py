"""The second stage of a run: the training loop, with its checkpoints and progress reports."""

import time
from typing import Any

from tokenleap.reporting import log, progress
from tokenleap.training.distillation.trainer import Trainer
from tokenleap.training.run_folder import SAVE_SECONDS, RunFolder

_MAX_REPORTS = 8


def run_steps(
    trainer: Trainer, folder: RunFolder, setup: dict[str, Any], *, until: float, steps: int | None
) -> tuple[float, float]:
    """Trains for `steps`, or until `folder.seconds` reaches `until`.

    Returns held-out tokens per pass before and after. A checkpoint in `folder` is resumed, provided that it was made
    with the same `setup`.
    """
    eval_seconds = time.monotonic()
    before = trainer.tokens_per_pass()
    eval_seconds = time.monotonic() - eval_seconds
    begun, checkpoint = folder.begin_training(setup), folder.checkpoint
    if checkpoint.exists():
        trainer.restore(checkpoint)
        log.info("resuming from step %d", trainer.step)
    until -= eval_seconds

    def fraction_done() -> float:
        by_time = (folder.seconds - begun) / max(until - begun, 1e-3) if trainer.step else 0.0
        return min(trainer.step / steps if steps and by_time < 1 else by_time, 1.0)

    # Evaluation takes at most 5 % of the time.
    reports = max(min(_MAX_REPORTS, int((until - begun) / eval_seconds / 20)), 1)
    saved, shown = folder.seconds, 0.0
    with progress("training the draft", 1) as advance:
        while (done := fraction_done()) < 1:
            trainer.train_step(done)
            advance(done - shown)
            shown = done
            report_due = int(done * reports) < int(fraction_done() * reports) < reports
            if report_due or fraction_done() == 1 or folder.seconds > saved + min(SAVE_SECONDS, until / 20):
                trainer.save(checkpoint)
                folder.save()
                saved = folder.seconds
            if report_due:
                log.info("step %d: %.2f tokens per pass on held-out text", trainer.step, trainer.tokens_per_pass())
    return before, trainer.tokens_per_pass()
