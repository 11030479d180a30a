"""Runs an encoder over many texts, a pass at a time. Texts lie end to end in a pass, so nothing is padded."""

from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import TypeAlias

import numpy as np

from tokenleap.backends.interface import Context, EncoderOps, Floats, PausingProgram, Program, Runtime, Tensor
from tokenleap.checks import check_int, shown
from tokenleap.engine.pooling import pooled, unit_length
from tokenleap.errors import CheckpointError, OptionError, PromptError
from tokenleap.models.encoders.head import Head
from tokenleap.models.encoders.loading import KEPT_ROWS, Encoder
from tokenleap.models.encoders.network import EncoderNetwork, Texts
from tokenleap.models.encoders.reader import TokenizedText
from tokenleap.models.encoders.reader import TooLongError as TooLongError

TextOrIds: TypeAlias = str | Sequence[int]
_Pass: TypeAlias = Generator[None, None, Floats]  # It yields where it pauses, and returns a row for each of its texts.

_CPU_ROWS = 256  # A longer pass is no faster, and delays whatever shares the threads.
_GPU_ROWS = 2048
# Models give the prompt for what is searched any of these names.
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")


class EmbeddingJob:
    """`result` has a row or a score for each text, in their order, once the job is `done`."""

    def __init__(
        self,
        tokenized: list[TokenizedText],
        shape: tuple[int, ...],
        rows: int,
        start: Callable[[list[TokenizedText]], _Pass],
    ) -> None:
        self.num_tokens = sum(len(each.tokens) for each in tokenized)
        self.num_truncated = sum(each.truncated for each in tokenized)
        self.result: Floats = np.zeros((len(tokenized), *shape), np.float32)
        self._tokenized, self._rows, self._start, self._next = tokenized, rows, start, 0
        self._paused: _Pass | None = None

    @property
    def done(self) -> bool:
        return self._next == len(self._tokenized)

    def step(self) -> None:
        """Runs one pass, or a fraction of a second of a long one."""
        running, self._paused = self._paused or self._start(self._next_texts()), None
        try:
            next(running)
        except StopIteration as end:
            self.result[self._next : self._next + len(end.value)] = end.value
            self._next += len(end.value)
        else:
            self._paused = running

    def run(self) -> Floats:
        while not self.done:
            self.step()
        return self.result

    def _next_texts(self) -> list[TokenizedText]:
        """As many as fit in a pass, and at least one."""
        tokenized, end = self._tokenized, self._next + 1
        rows = len(tokenized[self._next].tokens)
        while end < len(tokenized) and (rows := rows + len(tokenized[end].tokens)) <= self._rows:
            end += 1
        return tokenized[self._next : end]


class EmbeddingCore:
    """Any thread may make a job, which tokenises and checks its texts. Several threads may run their jobs at once."""

    def __init__(self, encoder: Encoder, runtime: Runtime) -> None:
        self.encoder, self._runtime = encoder, runtime
        self._rows = _CPU_ROWS if encoder.backend.device.endswith("cpu") else _GPU_ROWS
        # A pass takes these programs, with their working memory, and makes its own if another pass has them.
        self._idle: deque[tuple[Program, Program]] = deque(maxlen=1)

    def embedding_job(
        self,
        texts: Sequence[TextOrIds],
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        truncate: bool = False,
    ) -> EmbeddingJob:
        encoder = self.encoder
        if encoder.kind != "embedding":
            raise OptionError(f"{encoder.name} is a reranking model, which scores texts and gives no vectors")
        width = encoder.dimensions
        width = width if dimensions is None else check_int("dimensions", dimensions, 1, width)
        unit = self._normalizes(normalize)
        tokenized = self._read(texts, prompt_name, prompt, truncate)

        def run(some: list[TokenizedText]) -> _Pass:
            vectors = (yield from self._outputs(some, "plain"))[:, :width]
            return unit_length(vectors) if unit else vectors

        return EmbeddingJob(tokenized, (width,), self._rows, run)

    def reranking_job(
        self,
        query: str,
        texts: Sequence[str],
        prompt: str | None = None,
        normalize: bool | None = None,
        truncate: bool = False,
    ) -> EmbeddingJob:
        encoder = self.encoder
        if encoder.kind != "reranking":
            raise OptionError(
                f"{encoder.name} is an embedding model, which gives no scores; compare its vectors, or use a reranker"
            )
        output = "sigmoid" if self._normalizes(normalize) else "plain"
        tokenized = encoder.reader.pairs(query, texts, self._prompt(None, prompt), _flag("truncate", truncate))

        def run(some: list[TokenizedText]) -> _Pass:
            return (yield from self._outputs(some, output))[:, 0]

        return EmbeddingJob(tokenized, (), self._rows, run)

    def tokens(self, text: str, prompt_name: str | None = None, prompt: str | None = None) -> list[int]:
        return self.encoder.reader.all_tokens(text, self._prompt(prompt_name, prompt))

    def _read(
        self, texts: Sequence[TextOrIds], prompt_name: str | None, prompt: str | None, truncate: bool
    ) -> list[TokenizedText]:
        reader, chosen, tokenized = self.encoder.reader, self._prompt(prompt_name, prompt), []
        _flag("truncate", truncate)
        for index, text in enumerate(texts):
            label = f"text {index}" if len(texts) > 1 else "the text"
            if not isinstance(text, list | tuple | np.ndarray):
                tokenized.append(reader.text(text, chosen, truncate, label))  # type: ignore[arg-type]
            elif chosen and (prompt_name or prompt):
                raise PromptError(f"{label} is token ids, which are read as they are and so can have no prompt")
            else:
                tokenized.append(reader.ids(text, truncate, label))
        return tokenized

    def _prompt(self, name: str | None, given: str | None) -> str:
        prompts = self.encoder.prompts
        if given is not None:
            if name is not None:
                raise OptionError("give prompt or prompt_name, not both")
            if not isinstance(given, str):
                raise OptionError(f"prompt must be a string, not {shown(given)}")
            return given
        if name is None:
            return self.encoder.settings.default_prompt
        names = list(dict.fromkeys(["query", "document", *prompts]))
        if name not in names:
            raise OptionError(f"{self.encoder.name} has no prompt named {shown(name)}; it has {', '.join(names)}")
        forms = _DOCUMENT_PROMPTS if name == "document" else [name]
        return next((prompts[each] for each in forms if each in prompts), "")

    def _normalizes(self, asked: bool | None) -> bool:
        return self.encoder.settings.normalize if asked is None else _flag("normalize", asked)

    def _outputs(self, tokenized: list[TokenizedText], output: str) -> _Pass:
        encoder, runtime = self.encoder, self._runtime
        try:
            network, head = self._idle.pop()
        except IndexError:
            network = runtime.compile(partial(_network_pass, encoder.network))
            head = runtime.compile(partial(_head_pass, encoder.head))
        vectors = yield from self._pooled(network, tokenized)
        if encoder.head.layers:
            vectors = np.array(runtime.to_numpy(head((), x=vectors)[output]))
        if sum(len(each.tokens) for each in tokenized) <= KEPT_ROWS:
            self._idle.append((network, head))
        if not np.isfinite(vectors).all():
            raise CheckpointError(f"{encoder.name} gave numbers that are not finite; its weights may be damaged")
        return vectors

    def _pooled(self, network: Program, tokenized: list[TokenizedText]) -> _Pass:
        modes, lengths = self.encoder.settings.pooling, [len(each.tokens) for each in tokenized]
        starts = [0, *accumulate(lengths)]
        firsts = [min(each.first_pooled, len(each.tokens) - 1) for each in tokenized]
        inputs: dict[str, list[int]] = {"tokens": [], "positions": [], "types": [], "lengths": lengths}
        for each, length in zip(tokenized, lengths, strict=True):
            inputs["tokens"] += each.tokens.tolist()
            inputs["positions"] += range(length)
            inputs["types"] += [0] * (length - each.num_second) + [1] * each.num_second
        if modes == ("cls",):
            inputs["wanted"] = [start + first for start, first in zip(starts, firsts, strict=False)]
        elif modes == ("lasttoken",):
            inputs["wanted"] = [end - 1 for end in starts[1:]]
        outputs = (
            (yield from network.in_parts(**inputs)) if isinstance(network, PausingProgram) else network((), **inputs)
        )
        states = self._runtime.to_numpy(outputs["states"])
        if "wanted" in inputs:
            return np.array(states)
        texts = zip(starts, starts[1:], firsts, strict=False)
        return np.array([pooled(states[start:end], first, modes) for start, end, first in texts], np.float32)


def _network_pass(network: EncoderNetwork, ops: EncoderOps, context: Context, **inputs: Tensor) -> Mapping[str, Tensor]:
    return {"states": network.forward(ops, Texts(**inputs))}


def _head_pass(head: Head, ops: EncoderOps, context: Context, x: Tensor) -> Mapping[str, Tensor]:
    plain = head(ops, x)
    return {"plain": plain, "sigmoid": ops.activate(plain, "sigmoid")}


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise OptionError(f"{name} must be true or false, not {shown(value)}")
    return bool(value)
