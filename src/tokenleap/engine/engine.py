"""The engine that callers hold: a target, its drafters, and the caches of one conversation."""

from collections.abc import Sequence
from typing import Any

from tokenleap.checkpoints.checkpoint import Source
from tokenleap.checks import check_int
from tokenleap.drafters.loading import start_drafters
from tokenleap.drafters.protocol import Host
from tokenleap.engine.generation import Generation
from tokenleap.engine.loop import Loop
from tokenleap.engine.options import Options
from tokenleap.engine.prompts import Prompt, checked_stops, encode_prompt, resume_points
from tokenleap.engine.request import Request
from tokenleap.engine.results import Result
from tokenleap.engine.sampling import Sampling, published_sampling
from tokenleap.engine.tree import Policy
from tokenleap.errors import OptionError
from tokenleap.models.loading import Model, load_model


class Engine:
    """Cheap to make, since weights are shared. Use each engine from one thread at a time.

    docs/python.md lists the options.
    """

    def __init__(self, target: Model, draft: Any = "auto", **options: Any) -> None:
        if not isinstance(target, Model):
            raise OptionError(f"Engine takes what load_model returns, not {target!r:.80}; for a name, use Engine.load")
        chosen = Options.of(options | {"draft": draft})
        self._target = target
        self._context = chosen.context_for(target)
        self._sampling = published_sampling(target.checkpoint.published_sampling())
        policy = Policy(chosen.schedule, int(chosen.max_draft), target.network.vocab_size, int(chosen.tree_width))
        host = Host(
            target,
            target.backend.runtime(chosen.threads),
            self._context + policy.most_expanded,
            int(chosen.batch or target.backend.batch),
            float(chosen.min_confidence),
            float(chosen.tree_temperature),
            chosen.draft_device,
            policy.most_expanded,
        )
        self._loop = Loop(host, start_drafters(chosen.draft, chosen.draft_quant, host), policy)
        self._slot = self._loop.new_slot()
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
        return self._sampling

    def begin(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        sampling: Sampling | None = None,
        stop: str | Sequence[str] | None = None,
        think: bool | None = None,
    ) -> Generation:
        """Starts a request, and closes the one before it.

        A string is raw text, a list of messages goes through the chat template, and a list of ints is token ids.
        `think` switches a template's reasoning on or off; None leaves it as the template has it.
        """
        request = self._request(prompt, max_tokens, sampling, stop, think)
        self._close()
        self._loop.admit(request, self._slot)
        self._generation = Generation(self._loop, request)
        return self._generation

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        sampling: Sampling | None = None,
        stop: str | Sequence[str] | None = None,
        think: bool | None = None,
    ) -> Result:
        """`begin`, run to the end."""
        generation = self.begin(prompt, max_tokens=max_tokens, sampling=sampling, stop=stop, think=think)
        while generation.finish_reason is None:
            generation.step()
        return Result(generation.text, generation.tokens, generation.finish_reason, generation.stats)

    def reset(self) -> None:
        """Forgets the prefix cache and all that was learnt from earlier text."""
        self._close()
        self._loop.forget([self._slot])

    def _request(
        self,
        prompt: Prompt,
        max_tokens: int | None,
        sampling: Sampling | None,
        stop: str | Sequence[str] | None,
        think: bool | None,
    ) -> Request:
        if not isinstance(sampling, Sampling | None):
            raise OptionError(f"sampling must be a Sampling, not {sampling!r:.80}")
        limit = self._context if max_tokens is None else check_int("max_tokens", max_tokens, 1)
        if not isinstance(think, bool | None):
            raise OptionError(f"think must be True, False or None, not {think!r:.80}")
        variables = {} if think is None else {"enable_thinking": think}
        tokens = encode_prompt(self._target, prompt, self._context, **variables)
        limit = min(limit, self._context - len(tokens))
        request = Request(self._target.tokenizer, tokens, limit, sampling or self._sampling, checked_stops(stop))
        if self._slot.cache.needs_snapshots:
            request.snapshots = resume_points(self._target, prompt, tokens, **variables)
        return request

    def _close(self) -> None:
        if self._generation:
            self._generation.close()
