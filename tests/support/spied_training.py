"""`python -m support.spied_training SPYING MODEL OUTPUT OPTIONS` trains, and prints the result. The capitals are JSON.

The run does not depend on the machine's speed. SPYING may have:

- `record`: a file for each step's samples, gradients and weights. Every position is then an anchor, not a random few.
- `sequences`: how many this rank takes in a step.
- `kill_at`: the step at which the process is killed.
"""

import json
import signal
import sys
from dataclasses import asdict

import torch

import tokenleap
from tokenleap.cli.terminal import show_notes
from tokenleap.training import run, run_folder
from tokenleap.training.distillation import objective, trainer


def spy(record=None, sequences=None, kill_at=None):
    trainer._is_bfloat16_faster = lambda device: False
    run._MAX_SPEED_TEST_SECONDS, run_folder.VISIBLE_SECONDS = 0.0, 1.0
    if sequences:
        trainer._SEQUENCES_PER_STEP = sequences
    if record:
        objective._ANCHORS_PER_SEQUENCE = 1 << 20
    steps, train_step, clip = [], trainer.Trainer.train_step, torch.nn.utils.clip_grad_norm_

    def clipping(weights, limit):
        steps[-1]["gradients"] = torch.cat([each.grad.flatten() for each in weights if each.grad is not None])
        return clip(weights, limit)

    def stepping(self, progress):
        def weights():
            return torch.cat([each.detach().flatten() for each in self._student.weights.values()])

        if self.step == kill_at:
            signal.raise_signal(signal.SIGKILL)
        steps.append({"samples": self._step_indices(), "before": weights()})
        train_step(self, progress)
        steps[-1]["after"] = weights()
        if record:
            torch.save(steps, record)

    trainer.Trainer.train_step, torch.nn.utils.clip_grad_norm_ = stepping, clipping


if __name__ == "__main__":
    spying, model, output, options = map(json.loads, sys.argv[1:])
    spy(**spying)
    show_notes()
    try:
        print(json.dumps(asdict(tokenleap.train(model, output, **options)), default=str))
    except tokenleap.TokenleapError as error:
        sys.exit(f"error: {error}")
