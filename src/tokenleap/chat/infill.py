"""Filling in the middle, for models that have tokens for it."""

from tokenleap.chat.forms import AnswerForm
from tokenleap.chat.limits import refuse_if_huge
from tokenleap.chat.requests import Infill
from tokenleap.engine.text_model import TextModel
from tokenleap.errors import PromptError

# Before the prefix, the suffix and the middle: in Qwen, StarCoder and Granite, GLM, DeepSeek, and Code Llama.
_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),
)
_REPOSITORY = ("<|repo_name|>", "<reponame>", "<repo_name>")
_NEXT_FILE = ("<|file_sep|>", "<file_sep>")
_ENDS = ("<|fim_pad|>", "<fim_pad>", "<|endoftext|>", "▁<EOT>", *_REPOSITORY, *_NEXT_FILE)


def encode_infill(model: TextModel, infill: Infill, form: AnswerForm) -> tuple[list[int], AnswerForm]:
    """The prompt, and what becomes of the `form` that raw text would have."""
    tokenizer, known = model.tokenizer, model.tokenizer.vocabulary
    markers = next(([known[name] for name in names] for names in _MARKERS if known.keys() >= set(names)), None)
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
    tokens += [markers[0], *text(infill.prefix), markers[1], *text(infill.suffix), markers[2]]
    return tokens, form._replace(end_tokens=frozenset(known[name] for name in _ENDS if name in known) | {*markers})
