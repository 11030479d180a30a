"""Where the prompts for the training text come from: the user's file, or the target itself."""

import random
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

from tokenleap.bench.suite import read_suite
from tokenleap.chat.preparation import prompt_tokens
from tokenleap.chat.requests import ChatRequest, TextRequest
from tokenleap.checkpoints.checkpoint import Source
from tokenleap.engine.text_model import TextModel
from tokenleap.errors import PromptError
from tokenleap.models.loading import Model
from tokenleap.training.data.openings import Openings
from tokenleap.training.ranks import Ranks

MAX_PROMPT_TOKENS = 3072
MAX_GENERATED_PROMPT_TOKENS = 128  # This limits only the part that the target generates.
_MAX_OPENING_TOKENS = 64
_MAX_HELD_OUT = 32
_HELD_OUT_EVERY = 8  # One prompt in this many is held out, up to _MAX_HELD_OUT.


def task_indices(first: int, ranks: Ranks) -> Iterator[int]:
    """This rank's share of the tasks from `first` on. They are dealt in groups, so each rank gets both splits."""
    for group in count(ranks.rank, ranks.size):
        yield from range(first + group * _HELD_OUT_EVERY, first + (group + 1) * _HELD_OUT_EVERY)


class PromptTask(NamedTuple):
    """With no `suffix`, `prompt` is answered.

    Otherwise the target first completes `prompt` (the start of a user's message), and prompt + completion + suffix
    is answered.
    """

    prompt: list[int]
    suffix: list[int] | None
    held_out: bool


def read_prompts(path: Source) -> list[list[dict[str, str]]]:
    """Drops duplicates, so that no prompt is both held out and trained on."""
    conversations = list({repr(case.messages): case.messages for case in read_suite(Path(path))}.values())
    if len(conversations) < 2:
        raise PromptError(f"{path} has one distinct prompt; training needs at least two, since some are held out")
    return conversations


class UserPrompts:
    """Held-out prompts are answered once. Training prompts are cycled through, with a new seed each time."""

    def __init__(self, target: Model, conversations: list[list[dict[str, str]]], origin: str, context: int) -> None:
        prompts, model = [], TextModel.of(target, context)
        for number, messages in enumerate(conversations, 1):
            try:
                request = ChatRequest(messages) if target.template else TextRequest([_as_text(messages)])
                prompts.append(prompt_tokens(model, request))
            except PromptError as error:
                raise PromptError(f"{origin}, prompt {number}: {error}") from None
        self.max_prompt_tokens = max(map(len, prompts))
        random.Random(0).shuffle(prompts)
        num_held_out = min(-(-len(prompts) // _HELD_OUT_EVERY), _MAX_HELD_OUT)
        self._held_out, self._training = prompts[:num_held_out], prompts[num_held_out:]

    def task(self, index: int, rng: random.Random) -> PromptTask:
        held_before = min(-(-index // _HELD_OUT_EVERY), len(self._held_out))
        if index % _HELD_OUT_EVERY == 0 and held_before < len(self._held_out):
            return PromptTask(self._held_out[held_before], None, True)
        return PromptTask(self._training[(index - held_before) % len(self._training)], None, False)


class GeneratedPrompts:
    """The target writes its own prompts, by completing a user's message from a random opening."""

    def __init__(self, target: Model) -> None:
        if target.template is None:
            raise PromptError(
                f"{target.name} has no chat template, so it cannot generate prompts; use the prompts option"
            )
        mark = "MESSAGE-GOES-HERE"
        self._before, found, self._after = target.template.render([{"role": "user", "content": mark}]).partition(mark)
        if not found:
            raise PromptError(
                f"the chat template of {target.name} leaves out the user's message; use the prompts option"
            )
        self._tokenizer, self._openings = target.tokenizer, Openings(target.tokenizer)
        self.max_prompt_tokens = (
            len(self._tokenizer.encode(self._before + self._after)) + _MAX_OPENING_TOKENS + MAX_GENERATED_PROMPT_TOKENS
        )

    def task(self, index: int, rng: random.Random) -> PromptTask:
        opening, ending = self._openings.draw(rng)
        held_out = index % _HELD_OUT_EVERY == 0 and index < _HELD_OUT_EVERY * _MAX_HELD_OUT
        return PromptTask(
            self._tokenizer.encode(self._before + opening), self._tokenizer.encode(ending + self._after), held_out
        )


def _as_text(messages: list[dict[str, str]]) -> str:
    return "\n\n".join(message["content"] for message in messages)
