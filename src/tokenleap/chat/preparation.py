"""Turns a client's request into the engine's, in two stages, so that a server can try its grammar out in between."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tokenleap.chat.answer import Answer
from tokenleap.chat.grammar import AnswerGrammar, answer_grammar
from tokenleap.chat.infill import encode_infill
from tokenleap.chat.parser import OutputParser
from tokenleap.chat.prompt import encode_chat
from tokenleap.chat.requests import AnswerOptions, ChatRequest, Infill, TextRequest
from tokenleap.engine.input_processor import EncodedPrompt, InputProcessor
from tokenleap.engine.sampling import Sampling
from tokenleap.errors import OptionError


@dataclass(frozen=True)
class Prepared:
    """The prompts are tokens, and the grammar is written but not compiled."""

    processor: InputProcessor
    prompts: Sequence[EncodedPrompt]
    options: AnswerOptions
    grammar: AnswerGrammar
    new_parser: Callable[[], OutputParser] = OutputParser
    end_tokens: frozenset[int] = frozenset()
    score_prompts: bool = False

    def answers(self, defaults: Sampling) -> list[Answer]:
        """`n` for the first prompt, then `n` for the next. Their requests are ready to join a batch."""
        processor, options = self.processor, self.options
        sampling = replace(defaults, **options.sampling)
        if sampling.seed is None:
            sampling = replace(sampling, seed=secrets.randbelow(2**31))  # the choices share one
        if stray := [token for token in options.bias if not 0 <= token < processor.target.vocab_size]:
            last = processor.target.vocab_size - 1
            raise OptionError(f"logit_bias has the key {stray[0]!r:.40}, but token ids run from 0 to {last}")
        grammar = processor.grammar(self.grammar.source) if self.grammar.source else None
        answers = []
        for prompt in self.prompts:
            for index in range(options.n):
                request = processor.request(
                    prompt,
                    1 if options.max_tokens == 0 else options.max_tokens,
                    sampling,
                    list(options.stops),
                    grammar=grammar,
                    prediction=options.prediction,
                    answer=index,
                    bias=options.bias,
                )
                request.drafting, request.num_top_logprobs = options.drafting, options.num_top_logprobs
                request.end_tokens |= self.end_tokens
                request.prompt_logprobs = [] if self.score_prompts else None
                answers.append(Answer(request, self.new_parser(), silent=options.max_tokens == 0))
        return answers


def prepare(processor: InputProcessor, request: ChatRequest | TextRequest, *, strict: bool = False) -> Prepared:
    """With `strict`, what cannot be enforced of any schema is refused. Any thread may call it."""
    options, tokenizer = request.options, processor.target.tokenizer
    if isinstance(request, ChatRequest):
        chat = encode_chat(processor, request)
        grammar = answer_grammar(tokenizer, options, chat.encoded.reasoning, request.tools, chat.tool_format, strict)
        if chat.continued and (options.schema is not None or request.tools.must_call):
            raise OptionError("an answer that is begun cannot be bound to a schema or a call; leave out one of them")
        return Prepared(processor, [chat.encoded], options, grammar, chat.new_parser)

    prompts, end_tokens = [], frozenset[int]()
    for prompt in request.prompts:
        if isinstance(prompt, Infill):
            tokens, end_tokens = encode_infill(processor.target, prompt, processor.context)
            prompts.append(processor.encode(tokens))
        else:
            prompts.append(processor.encode(prompt))
    grammar = answer_grammar(tokenizer, options, strict=strict)
    return Prepared(processor, prompts, options, grammar, OutputParser, end_tokens, request.score_prompts)
