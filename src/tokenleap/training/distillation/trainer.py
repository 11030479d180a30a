"""Takes optimiser steps, and saves and restores all that is needed to take the next."""

import random
import time
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError

from tokenleap.errors import CheckpointError, TokenleapError, first_line
from tokenleap.files import replacing
from tokenleap.training.data.dataset import Dataset
from tokenleap.training.distillation.objective import Objective
from tokenleap.training.distillation.students import Student

_SEQUENCES = 8  # in a step
_WARM_UP = 0.03
_TABLES = ("markov_w", "codebook")  # matrices with a row for each token
_MUON_RATE = 3.0  # times Adam's
_TABLE_RATE = 25.0  # most of their rows are touched seldom, so they take larger steps


class Learner:
    """Adam, but where bfloat16 is fast, Muon for the layers' matrices: it gets more from the same text."""

    def __init__(
        self, student: Student, objective: Objective, data: Dataset, rate: float, seed: int, device: torch.device
    ) -> None:
        self.step = 0
        self._student, self._objective, self._data, self._seed = student, objective, data, seed
        self._numbers = data.numbers(held_out=False)
        self._held_out = data.numbers(held_out=True)
        halved = _is_bfloat16_faster(device)
        self._precision = torch.autocast(device.type, torch.bfloat16, enabled=halved)
        tables = [own for name, own in student.weights.items() if any(part in name for part in _TABLES)]
        others = [own for name, own in student.weights.items() if not any(part in name for part in _TABLES)]
        is_matrix = [own.ndim == 2 and min(own.shape) > 1 and halved for own in others]
        matrices, vectors = (
            [own for own, it in zip(others, is_matrix, strict=True) if it == kind] for kind in (True, False)
        )
        groups = [{"params": vectors, "lr": rate}, {"params": tables, "lr": _TABLE_RATE * rate}]
        self._optimisers: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0.01, fused=True)
        ]
        if matrices:  # in float32, Muon's own arithmetic would cost as much as it gains
            self._optimisers.append(
                torch.optim.Muon(matrices, _MUON_RATE * rate, 0.1, 0.9, ns_steps=4, adjust_lr_fn="match_rms_adamw")
            )
        self._groups = [(group, group["lr"]) for optimiser in self._optimisers for group in optimiser.param_groups]

    def learn(self, progress: float) -> None:
        """`progress` is the share of the training that is behind it."""
        rng = random.Random(f"{self._seed} {self.step}")
        torch.manual_seed(rng.getrandbits(63))
        samples = [self._data[number] for number in self._turn()]
        with self._precision:
            loss = self._objective.loss(samples, rng)
        if not loss.isfinite():
            raise TokenleapError("the training loss is not finite; run again with a lower learning_rate")
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._student.weights.values(), 1.0)
        for group, rate in self._groups:
            group["lr"] = rate * min(0.1 + progress / _WARM_UP, 1.0, 0.02 + 1.25 * (1 - progress))
        for optimiser in self._optimisers:
            optimiser.step()
            optimiser.zero_grad()
        self.step += 1

    def tokens_per_pass(self) -> float:
        with self._precision:
            return self._objective.tokens_per_pass([self._data[number] for number in self._held_out])

    def save(self, path: Path) -> None:
        tensors = {"step": torch.tensor(self.step)}
        for name, own in self._student.weights.items():
            tensors[name] = own.detach().cpu()
            for index, optimiser in enumerate(self._optimisers):
                tensors |= {f"{name}:{index}:{key}": value.cpu() for key, value in optimiser.state.get(own, {}).items()}
        with replacing(path) as file:
            file.write(safetensors.torch.save(tensors))

    @torch.no_grad()
    def restore(self, path: Path) -> None:
        try:
            tensors = safetensors.torch.load_file(path)
            self.step = int(tensors["step"])
            for name, own in self._student.weights.items():
                own.copy_(tensors[name])
        except (SafetensorError, KeyError, RuntimeError) as error:
            raise CheckpointError(
                f"{path} is damaged ({first_line(error)}); delete it to train again on the same text"
            ) from None
        for index, optimiser in enumerate(self._optimisers):
            trained = {own for group in optimiser.param_groups for own in group["params"]}
            for name, own in self._student.weights.items():
                prefix = f"{name}:{index}:"
                state = {
                    key.removeprefix(prefix): value.to(own.device)
                    for key, value in tensors.items()
                    if key.startswith(prefix)
                }
                if own in trained and state:
                    optimiser.state[own] = state

    def _turn(self) -> list[int]:
        """Each sequence comes once in an epoch."""
        steps = max(len(self._numbers) // _SEQUENCES, 1)
        order = random.Random(f"{self._seed} epoch {self.step // steps}").sample(self._numbers, len(self._numbers))
        return order[self.step % steps * _SEQUENCES :][:_SEQUENCES]


def _is_bfloat16_faster(device: torch.device) -> bool:
    if device.type != "cpu":
        return True

    def seconds(values: torch.Tensor) -> float:
        started = time.perf_counter()
        values @ values
        return time.perf_counter() - started

    full, half = (
        min(seconds(torch.ones(384, 384, dtype=dtype)) for _ in range(8)) for dtype in (torch.float32, torch.bfloat16)
    )
    return half < full
