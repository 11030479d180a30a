"""Requests that arrived together. Their choices take turns with other jobs', and are cancelled as one."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence

from tokenleap.checkpoints.tokenizer import Tokenizer
from tokenleap.engine.grammar import Grammar
from tokenleap.engine.logprobs import TokenLogprobs
from tokenleap.engine.request import Request
from tokenleap.engine.running import RunningRequest, Siblings


class Job:
    """`EngineCore.job` makes it. The first request's `n` choices are numbered first, and then the next one's.

    A choice gets its record only when it is about to run, since each holds a copy of the prompt and of the grammar.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        requests: Sequence[Request],
        compile_grammar: Callable[[str], Grammar],
        outputs: Mapping[int, Sequence[int]] | None,
    ) -> None:
        self._tokenizer, self._requests, self._outputs = tokenizer, requests, outputs or {}
        self._grammars = {source: compile_grammar(source) for source in {each.grammar for each in requests} if source}
        self._scores: list[list[TokenLogprobs]] = [[] for _ in requests]
        choices = [(index, answer) for index, request in enumerate(requests) for answer in range(request.n)]
        self._unstarted = deque(each for each in enumerate(choices) if outputs is None or each[0] in outputs)
        self.siblings = Siblings(len(self._unstarted))
        self.started: dict[RunningRequest, int] = {}  # Each choice that is in the batch has its number here.

    @property
    def num_unstarted(self) -> int:
        return len(self._unstarted)

    def start_next(self) -> RunningRequest:
        choice, (index, answer) = self._unstarted.popleft()
        request, output = self._requests[index], self._outputs.get(choice, ())
        grammar = self._grammars[request.grammar].fork() if request.grammar else None
        running = RunningRequest(self._tokenizer, request, answer, grammar, self.siblings)
        if request.scores_prompt and not output:
            running.prompt_logprobs = self._scores[index]  # The choices share the list, so only one fills it.
        # Emitting its earlier output again puts its grammar where it was, and leaves it holding back the same bytes.
        with running.containing_failure():
            for token in output:
                running.emit(token, None)
        running.take_update(choice)
        self.started[running] = choice
        return running
