"""Filling in the middle, for models that have tokens for it."""

from bisect import bisect_right
from contextlib import suppress
from weakref import WeakKeyDictionary

from tokenleap.chat.forms import AnswerForm
from tokenleap.chat.grammar import AnswerGrammar
from tokenleap.chat.limits import refuse_if_huge
from tokenleap.chat.requests import Infill
from tokenleap.checkpoints.tokenizer import Tokenizer
from tokenleap.engine.grammar_builder import GrammarBuilder, quoted
from tokenleap.engine.text_model import TextModel
from tokenleap.engine.triggers import Triggers
from tokenleap.errors import PromptError

# These precede the prefix, the suffix and the middle, in Qwen, StarCoder and Granite, GLM, DeepSeek, and Code Llama.
INFILL_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),
)
_REPOSITORY = ("<|repo_name|>", "<reponame>", "<repo_name>")
_NEXT_FILE = ("<|file_sep|>", "<file_sep>")
_ENDS = ("<|fim_pad|>", "<fim_pad>", "<|endoftext|>", "▁<EOT>", *_REPOSITORY, *_NEXT_FILE)
_MAX_HEALED = 8  # A token that is cut in two is seldom spelt with more tokens than this.
_sorted_pieces = WeakKeyDictionary[Tokenizer, list[bytes]]()


def encode_infill(model: TextModel, infill: Infill, form: AnswerForm) -> tuple[list[int], AnswerForm]:
    """The prompt, and what becomes of the `form` that raw text would have."""
    tokenizer, known = model.tokenizer, model.tokenizer.vocabulary
    markers = next(([known[name] for name in names] for names in INFILL_MARKERS if known.keys() >= set(names)), None)
    if markers is None:
        raise PromptError(f"{model.name} has no tokens for filling in the middle; use a model for code, or no suffix")
    refuse_if_huge(model, "".join([infill.prefix, infill.suffix, *map("".join, infill.files)]))

    def first_of(names: tuple[str, ...]) -> list[int]:
        return [known[name] for name in names if name in known][:1]

    text, tokens = tokenizer.encode_literal, tokenizer.encode_raw("")
    if infill.files and (next_file := first_of(_NEXT_FILE)):
        tokens += [*repository, *text("project\n")] if (repository := first_of(_REPOSITORY)) else []
        for name, content in [*infill.files, ("current", "")]:
            tokens += next_file + text(f"{name}\n{content}")
    else:
        tokens += text("".join(f"{content}\n\n" for _, content in infill.files))
    prefix = text(infill.prefix)
    if form.grammar.source is None and (count := _num_unfinished(tokenizer, prefix)):
        # The model writes these tokens' text again, in the tokens that it would have chosen itself.
        prefix, healed = prefix[:-count], tokenizer.decode(prefix[-count:])
        source = GrammarBuilder(tokenizer).triggered_source(quoted(healed), Triggers())
        form = form._replace(grammar=AnswerGrammar(source, []), unshown=healed.encode())
    tokens += [markers[0], *prefix, markers[1], *text(infill.suffix), markers[2]]
    return tokens, form._replace(end_tokens=frozenset(known[name] for name in _ENDS if name in known) | {*markers})


def _num_unfinished(tokenizer: Tokenizer, tokens: list[int]) -> int:
    """Counts the last tokens that together spell the beginning of a longer one."""
    if (pieces := _sorted_pieces.get(tokenizer)) is None:
        ordinary = set(tokenizer.vocabulary.values()) - tokenizer.control_tokens
        pieces = _sorted_pieces[tokenizer] = sorted(map(tokenizer.piece, ordinary))
    for count in range(min(_MAX_HEALED, len(tokens)), 0, -1):
        end = b"".join(map(tokenizer.piece, tokens[-count:]))
        following = bisect_right(pieces, end)
        with suppress(UnicodeDecodeError):  # The grammar cannot start inside a character.
            if end.decode() and following < len(pieces) and pieces[following].startswith(end):
                return count
    return 0
