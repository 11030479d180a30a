"""The engine that callers hold: a target, its drafters, and their prefix cache."""

import platform
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from tokenleap.checkpoints.checkpoint import Source
from tokenleap.checks import check_int
from tokenleap.drafters.loading import start_drafters
from tokenleap.drafters.protocol import DrafterContext
from tokenleap.engine.batch import MAX_PARALLEL, Batch
from tokenleap.engine.generation import Generation
from tokenleap.engine.grammar_builder import GrammarBuilder
from tokenleap.engine.input_processor import InputProcessor
from tokenleap.engine.loop import DecodeLoop
from tokenleap.engine.options import Options
from tokenleap.engine.prompts import Prompt
from tokenleap.engine.request import Request
from tokenleap.engine.results import Result
from tokenleap.engine.sampling import Sampling
from tokenleap.engine.scheduling.profile import profile_path
from tokenleap.engine.schemas.enforced import EnforcedSchema
from tokenleap.engine.sequences import cache_manager
from tokenleap.engine.tree import DraftPolicy
from tokenleap.errors import OptionError, PromptError
from tokenleap.models.loading import Model, for_context, load_model


class Engine:
    """Cheap to make, since weights are shared. Use each engine from one thread at a time.

    docs/python.md lists the options.
    """

    def __init__(self, target: Model, draft: Any = "auto", **options: Any) -> None:
        if not isinstance(target, Model):
            raise OptionError(f"Engine takes what load_model returns, not {target!r:.80}; for a name, use Engine.load")
        chosen = Options.of(options | {"draft": draft})
        self._context = chosen.context_for(target)
        self._target = target = for_context(target, self._context)
        policy = DraftPolicy(chosen.schedule, int(chosen.max_draft), target.network.vocab_size, int(chosen.tree_width))
        runtime = target.backend.runtime(chosen.threads)
        ctx = DrafterContext(
            target,
            runtime,
            self._context + policy.max_expanded,
            int(chosen.batch or target.backend.prefill_chunk),
            float(chosen.min_confidence),
            float(chosen.tree_temperature),
            chosen.draft_device,
            policy.max_expanded,
            cache_manager(runtime, persist=chosen.persist_cache),
        )
        drafters = start_drafters(chosen.draft, chosen.draft_quant, ctx)
        stored = None
        if drafters and chosen.schedule == "auto":
            setting = repr((ctx.runtime.describe(), platform.node(), chosen.kv_quant, chosen.draft_device))
            stored = profile_path(setting, target.identity, *(each.name + each.identity for each in drafters))
        self._loop = DecodeLoop(ctx, drafters, policy, kv_quant=chosen.kv_quant, profile_path=stored)
        weakref.finalize(self._loop, ctx.caches.budget.free_all)  # or the blocks would wait for the cycle collector
        self._processor = InputProcessor(target, self._context, self._loop.sequences.layout.needs_snapshots)
        self._generation: Generation | None = None

    @classmethod
    def load(
        cls, model: Source, draft: Any = "auto", *, quant: str = "q8_0", device: str = "cpu", **options: Any
    ) -> "Engine":
        """`Engine(load_model(model, quant=quant, device=device), draft, **options)`, with the options checked first."""
        Options.of(options | {"draft": draft})
        return cls(load_model(model, quant=quant, device=device), draft, **options)

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its answer can have together."""
        return self._context

    @property
    def sampling(self) -> Sampling:
        """What a request without `sampling` gets: the defaults, overlaid with the model's published settings."""
        return self._processor.sampling

    def begin(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        sampling: Sampling | None = None,
        stop: str | Sequence[str] | None = None,
        think: bool | None = None,
        schema: Mapping[str, Any] | None = None,
        prediction: str | None = None,
    ) -> Generation:
        """Starts a request, and closes the one before it.

        A string is raw text, a list of messages goes through the chat template, and a list of ints is token ids.
        `think` switches a template's reasoning on or off; None leaves it as the template has it.
        `schema` makes the answer JSON that fits this JSON Schema, with no reasoning unless `think` asks for it.
        `prediction` is text that the answer is likely to repeat much of. It changes only the speed.
        """
        request = self._request(prompt, max_tokens, sampling, stop, think, schema, prediction)
        self._close()
        batch = Batch(self._loop, 1)
        self._generation = Generation(batch, request)
        batch.waiting.append(request)
        batch.admit()
        if request.error:
            raise request.error
        return self._generation

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        sampling: Sampling | None = None,
        stop: str | Sequence[str] | None = None,
        think: bool | None = None,
        schema: Mapping[str, Any] | None = None,
        prediction: str | None = None,
    ) -> Result:
        """`begin`, run to the end."""
        generation = self.begin(
            prompt,
            max_tokens=max_tokens,
            sampling=sampling,
            stop=stop,
            think=think,
            schema=schema,
            prediction=prediction,
        )
        while generation.finish_reason is None:
            generation.step()
        return Result(generation.text, generation.tokens, generation.finish_reason, generation.stats)

    def generate_batch(
        self,
        prompts: Sequence[Prompt],
        *,
        max_tokens: int | None = None,
        sampling: Sampling | Sequence[Sampling] | None = None,
        stop: str | Sequence[str] | None = None,
        think: bool | None = None,
        schema: Mapping[str, Any] | None = None,
        parallel: int = 8,
    ) -> list[Result]:
        """What `generate` gives for each prompt, with up to `parallel` of them sharing each pass.

        `sampling` is one for all the prompts, or a list with one for each.
        """
        if not isinstance(prompts, list | tuple):
            raise PromptError(f"prompts must be a list of prompts, not {type(prompts).__name__}")
        samplings: Sequence[Any] = sampling if isinstance(sampling, list | tuple) else [sampling] * len(prompts)
        if len(samplings) != len(prompts):
            raise OptionError(f"sampling has {len(samplings)} entries for {len(prompts)} prompts")
        parallel = check_int("parallel", parallel, 1, MAX_PARALLEL)
        requests = [
            self._request(prompt, max_tokens, each, stop, think, schema, None)
            for prompt, each in zip(prompts, samplings, strict=True)
        ]
        self._close()
        batch = Batch(self._loop, parallel)
        batch.waiting += requests
        try:
            while batch:
                for request in batch.step():
                    if request.error:
                        raise request.error
        finally:
            for request in list(batch.running):
                batch.remove(request)
        return [_result(request) for request in requests]

    def reset(self) -> None:
        """Forgets the prefixes in memory, lookup's history and the drafters' calibrations."""
        self._close()
        self._loop.reset()

    def _request(
        self,
        prompt: Prompt,
        max_tokens: int | None,
        sampling: Sampling | None,
        stop: str | Sequence[str] | None,
        think: bool | None,
        schema: Mapping[str, Any] | None,
        prediction: str | None,
    ) -> Request:
        encoded = self._processor.encode(prompt, False if schema is not None and think is None else think)
        grammar = None
        if schema is not None:
            builder, reasoning = GrammarBuilder(self._target.tokenizer), encoded.reasoning
            answer = builder.headed(builder.json(EnforcedSchema(schema)), reasoning)
            source = builder.source(answer, reasoning if reasoning and (think or reasoning.begun) else None)
            grammar = self._processor.grammar(source)
        return self._processor.request(encoded, max_tokens, sampling, stop, grammar=grammar, prediction=prediction)

    def _close(self) -> None:
        if self._generation:
            self._generation.close()


def parts_of(engine: Engine) -> tuple[InputProcessor, DecodeLoop]:
    """For the server, which runs the loop itself."""
    return engine._processor, engine._loop


def _result(request: Request) -> Result:
    assert request.finish_reason is not None
    step = request.take_step()
    return Result(step.text, step.tokens, request.finish_reason, request.stats)
