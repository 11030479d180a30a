"""`tokenleap.train`, which can be imported without torch."""

import time
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from tokenleap.checkpoints.checkpoint import Source
from tokenleap.errors import TokenleapError
from tokenleap.training.options import TrainOptions

if TYPE_CHECKING:
    from tokenleap.training.run import TrainingResult


def train(model: Source, output: Source, **options: Any) -> "TrainingResult":
    """Trains a draft for `model`, and saves it in the folder `output`. docs/training.md lists the options.

    Calling it again after an interruption resumes the run.
    """
    started, checked = time.monotonic(), TrainOptions.of(options)
    if find_spec("torch") is None:
        raise TokenleapError('training needs PyTorch; in tokenleap\'s source folder, run: pip install ".[train]"')
    from tokenleap.training.run import run_training

    try:
        return run_training(model, output, checked, started)
    except OSError as error:
        raise TokenleapError(
            f"cannot write {error.filename or output}: {error.strerror or error}; fix that and repeat the run to resume"
        ) from None
