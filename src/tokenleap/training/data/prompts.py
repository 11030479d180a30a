"""Where the prompts for the training text come from: the user's file, or the target itself."""

import random
from pathlib import Path
from typing import NamedTuple

from tokenleap.bench.suite import read_suite
from tokenleap.checkpoints.checkpoint import Source
from tokenleap.engine.prompts import encode_prompt
from tokenleap.errors import PromptError
from tokenleap.models.loading import Model
from tokenleap.training.data.openings import Openings

MAX_PROMPT_TOKENS = 3072
MAX_OWN_PROMPT_TOKENS = 128  # of the part that the target writes
_MAX_OPENING = 64
_MAX_HELD_OUT = 32
_HELD_OUT_SHARE = 8  # one in so many, until there are enough


class Task(NamedTuple):
    """With a `closing`, the target first goes on from `prompt`; that and `closing` are then the prompt to answer."""

    prompt: list[int]
    closing: list[int] | None
    held_out: bool


def read_prompts(path: Source) -> list[list[dict[str, str]]]:
    """Each prompt once, so that none is both held out and trained on."""
    conversations = list({repr(case.messages): case.messages for case in read_suite(Path(path))}.values())
    if len(conversations) < 2:
        raise PromptError(f"{path} has one distinct prompt; training needs at least two, since some are held out")
    return conversations


class UserPrompts:
    """Those that are held out are answered once. The others are answered again and again, with other seeds."""

    def __init__(self, target: Model, conversations: list[list[dict[str, str]]], origin: str, context: int) -> None:
        prompts = []
        for number, messages in enumerate(conversations, 1):
            try:
                prompts.append(encode_prompt(target, messages if target.template else _as_text(messages), context))
            except PromptError as error:
                raise PromptError(f"{origin}, prompt {number}: {error}") from None
        self.longest = max(map(len, prompts))
        random.Random(0).shuffle(prompts)
        count = min(-(-len(prompts) // _HELD_OUT_SHARE), _MAX_HELD_OUT)
        self._held_out, self._others = prompts[:count], prompts[count:]

    def task(self, number: int, rng: random.Random) -> Task:
        held_before = min(-(-number // _HELD_OUT_SHARE), len(self._held_out))
        if number % _HELD_OUT_SHARE == 0 and held_before < len(self._held_out):
            return Task(self._held_out[held_before], None, True)
        return Task(self._others[(number - held_before) % len(self._others)], None, False)


class OwnPrompts:
    def __init__(self, target: Model) -> None:
        if target.template is None:
            raise PromptError(
                f"{target.name} has no chat template, so it cannot write its own prompts; give it some with prompts"
            )
        mark = "MESSAGE-GOES-HERE"
        self._before, found, self._after = target.template.render([{"role": "user", "content": mark}]).partition(mark)
        if not found:
            raise PromptError(f"the chat template of {target.name} leaves out the user's message; give it some prompts")
        self._tokenizer, self._openings = target.tokenizer, Openings(target.tokenizer)
        self.longest = len(self._tokenizer.encode(self._before + self._after)) + _MAX_OPENING + MAX_OWN_PROMPT_TOKENS

    def task(self, number: int, rng: random.Random) -> Task:
        opening, ending = self._openings.draw(rng)
        held_out = number % _HELD_OUT_SHARE == 0 and number < _HELD_OUT_SHARE * _MAX_HELD_OUT
        return Task(
            self._tokenizer.encode(self._before + opening), self._tokenizer.encode(ending + self._after), held_out
        )


def _as_text(messages: list[dict[str, str]]) -> str:
    return "\n\n".join(message["content"] for message in messages)
