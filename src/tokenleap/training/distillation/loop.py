"""The second part of a run: paces the learner's steps, its checkpoints and its reports."""

import time
from typing import Any

from tokenleap.reporting import log, progress
from tokenleap.training.distillation.trainer import Learner
from tokenleap.training.run_folder import SAVE_SECONDS, RunFolder

_REPORTS = 8


def teach(
    learner: Learner, folder: RunFolder, setup: dict[str, Any], *, until: float, steps: int | None
) -> tuple[float, float]:
    """Held-out tokens a pass, before and after. `setup` is what a checkpoint depends on."""
    judging = time.monotonic()
    before = learner.tokens_per_pass()
    judging = time.monotonic() - judging
    begun, checkpoint = folder.begin_training(setup), folder.checkpoint
    if checkpoint.exists():
        learner.restore(checkpoint)
        log.info("going on from step %d", learner.step)
    until -= judging

    def share() -> float:
        by_time = (folder.seconds - begun) / max(until - begun, 1e-3) if learner.step else 0.0
        return min(learner.step / steps if steps and by_time < 1 else by_time, 1.0)

    # Judging takes at most a twentieth of the time.
    reports = max(min(_REPORTS, int((until - begun) / judging / 20)), 1)
    saved, shown = folder.seconds, 0.0
    with progress("training the draft", 1) as advance:
        while (done := share()) < 1:
            learner.learn(done)
            advance(done - shown)
            shown = done
            due = int(done * reports) < int(share() * reports) < reports
            if due or share() == 1 or folder.seconds > saved + min(SAVE_SECONDS, until / 20):
                learner.save(checkpoint)
                folder.save()
                saved = folder.seconds
            if due:
                log.info("step %d: %.2f tokens a pass on held-out text", learner.step, learner.tokens_per_pass())
    return before, learner.tokens_per_pass()
