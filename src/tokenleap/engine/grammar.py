"""Binds an answer to a grammar, with llguidance."""

from copy import copy

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from tokenleap.backends.cache import common_prefix
from tokenleap.backends.interface import Floats
from tokenleap.checkpoints.tokenizer import Tokenizer
from tokenleap.errors import OptionError

_LIMITS = LLParserLimits(verbose_errors=False)


class Grammar:
    """One request's place in its grammar.

    Drafters use a matcher of their own. The one that masks the target's logits thus gets the same calls whatever is
    drafted, so even llguidance's limits on effort cannot make the text depend on a drafter.
    """

    def __init__(self, vocabulary: LLTokenizer, source: str) -> None:
        self.source = source
        self._matcher = LLMatcher(vocabulary, source, log_level=0, limits=_LIMITS)
        self._check()
        self._output: list[int] = []
        self._draft_matcher = self._matcher.deep_copy()
        self._draft_matcher_tokens: list[int] = []
        self._agreed = 0  # tokens that `_output` and `_draft_matcher_tokens` are known to share

    def fork(self) -> "Grammar":
        """For another request, without compiling it again. This one must not have advanced."""
        other = copy(self)
        other._matcher, other._draft_matcher = self._matcher.deep_copy(), self._matcher.deep_copy()
        other._output, other._draft_matcher_tokens = [], []
        return other

    @property
    def complete(self) -> bool:
        """Whether nothing can follow."""
        return self._matcher.is_stopped()

    def mask(self, logits: Floats) -> None:
        """Rules out what cannot come next."""
        allowed = self._matcher.compute_logit_bias()
        self._check()
        _keep_only(allowed, logits)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()
        self._output.append(token)

    def mask_after(self, drafted: list[int], logits: Floats) -> None:
        _keep_only(self._draft_matcher_after(drafted).compute_logit_bias(), logits)

    def allows(self, drafted: list[int], token: int) -> bool:
        return self._draft_matcher_after(drafted).validate_tokens([token]) == 1

    def forced_after(self, drafted: list[int]) -> list[int]:
        return self._draft_matcher_after(drafted).compute_ff_tokens()

    def _draft_matcher_after(self, drafted: list[int]) -> LLMatcher:
        if self._draft_matcher.is_error():
            self._draft_matcher, self._draft_matcher_tokens = self._matcher.deep_copy(), list(self._output)
        walked, wanted = self._draft_matcher_tokens[self._agreed :], self._output[self._agreed :] + drafted
        shared = common_prefix(walked, wanted)
        if shared < len(walked):
            self._draft_matcher.rollback(len(walked) - shared)
        if shared < len(wanted):
            self._draft_matcher.consume_tokens(wanted[shared:])
        self._draft_matcher_tokens[self._agreed :] = wanted
        self._agreed = len(self._output)
        return self._draft_matcher

    def _check(self) -> None:
        if self._matcher.is_error():
            raise grammar_error(self._matcher.get_error())


def grammar_error(report: str) -> OptionError:
    lines = report.strip().splitlines() or [""]
    cause = lines[0].rpartition("failed to compile JSON schema: ")[2]  # before it is a place in our grammar
    if cause.endswith("regex parse error:"):  # the pattern follows, and then what is wrong with it
        reason = next((line.removeprefix("error: ") for line in lines if line.startswith("error: ")), "")
        cause = f"in the pattern {lines[1].strip():.80}, {reason}"
    return OptionError(f"the schema cannot be enforced: {cause:.300}")


def grammar_vocabulary(tokenizer: Tokenizer, size: int) -> LLTokenizer:
    """Slow to build; any number of grammars and threads may share it."""
    adapter = _TokenizerAdapter(tokenizer, size)
    return LLTokenizer(TokenizerWrapper(adapter), eos_token=sorted(adapter.ends))


class _TokenizerAdapter:
    """A tokenizer as llguidance wants it. It needs an end token, so one beyond the logits stands in for none."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer = tokenizer
        self.ends = {token for token in tokenizer.end_tokens if token < size} or {size}
        self.eos_token_id = min(self.ends)
        self.tokens = [*map(tokenizer.piece, range(size)), b"<end>"]
        special = {token for token, entry in tokenizer.core.get_added_tokens_decoder().items() if entry.special}
        self.special_token_ids = sorted({token for token in special if token < size} | self.ends | {size})
        self._by_byte = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}

    def __call__(self, text: str | bytes) -> list[int]:
        """Tokens that spell exactly `text`. Some tokenizers put a space before a text, or normalise it."""
        text = text if isinstance(text, str) else text.decode()
        for lead in ("", "\n"):
            tokens, spelt = [], b""
            for token in reversed(self._tokenizer.encode_literal(lead + text)):
                tokens.append(token)
                spelt = self._tokenizer.piece(token) + spelt
                if spelt == text.encode():
                    return tokens[::-1]
        return [self._by_byte[byte] for byte in text.encode() if byte in self._by_byte]


def _keep_only(allowed: bytes, logits: Floats) -> None:
    flags = np.frombuffer(allowed, np.uint8)[: len(logits)]  # a draft may have more rows or fewer
    np.putmask(logits[: len(flags)], flags == 0, -np.inf)
    logits[len(flags) :] = -np.inf
