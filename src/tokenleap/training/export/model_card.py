"""The model card that goes with a trained draft."""

from dataclasses import fields
from pathlib import Path

from tokenleap.models.loading import Model
from tokenleap.training.export.speed_test import SpeedTest
from tokenleap.training.options import TrainOptions

_TITLES = {"dspark": "DSpark", "dflash": "DFlash", "mtp": "MTP"}


def model_card(
    target: Model,
    method: str,
    options: TrainOptions,
    *,
    num_ranks: int,
    tokens: int,
    steps: int,
    proposals: int,
    before: float,
    after: float,
    speed_test: SpeedTest,
) -> str:
    flags = [f"--method {method}", f"--minutes {options.minutes:g}"]
    for field in fields(options)[2:]:  # The first two fields are method and minutes.
        value = getattr(options, field.name)
        if value != field.default and field.name not in ("overwrite", "keep_data"):
            shown = Path(value).name if field.name in ("prompts", "init") and Path(value).exists() else value
            flags.append(f"--{field.name.replace('_', '-')}" + ("" if value is True else f" {shown}"))
    source = "the prompts in a file" if options.prompts else "prompts that it generated itself"
    together = f" on {num_ranks} ranks under torchrun" if num_ranks > 1 else ""
    machine = target.backend.runtime(options.threads).describe()
    return f"""---
base_model: "{target.name}"
tags: [speculative-decoding, {method}, tokenleap]
---

# A {_TITLES[method]} draft for {target.name}

A speculative decoding draft: that model verifies its proposals, so it changes the speed and never the output.

    tokenleap run {target.name} --draft THIS_FOLDER

## Recipe

    tokenleap train {target.name} {" ".join(flags)} --output THIS_FOLDER

The target answered {source}, {tokens:,} tokens in all. The draft was then distilled from the target's
distributions for {steps:,} steps{together}.

## Measured

| On held-out prompts, greedy | |
|---|---|
| Tokens per pass with a chain of {proposals} | {after:.2f} ({before:.2f} before training) |
| Speed over plain decoding | {speed_test.gain:.2f}x, from {speed_test.plain_speed:.1f} tokens per second |

The speed was measured with this draft alone, on {speed_test.num_prompts} of those prompts, on {machine}.
"""
