"""Loads a checkpoint's tokenizer, end tokens and chat template, from a folder or from GGUF metadata."""

from collections.abc import Callable

import tokenizers

from tokenleap.checkpoints.chat_template import ChatTemplate
from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.checkpoints.config import read_config, read_text
from tokenleap.checkpoints.gguf_tokenizer import build_tokenizer
from tokenleap.checkpoints.tokenizer import Tokenizer
from tokenleap.errors import CheckpointError, first_line

# GGUF metadata does not list all of a model's end tokens, so added tokens with these texts also end an answer.
_ENDS_OF_TURN = {
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>", "<end_of_turn>"),
    *("<turn|>", "<|tool_response>", "<eos>"),
}
# The values of `tokenizer.ggml.pre` that imply a start token when the file has no `add_bos_token`.
_BOS_BY_DEFAULT = ("llama-bpe", "llama3", "llama-v3", "tekken", "pixtral")


def load_text(checkpoint: Checkpoint, other_template: str = "") -> tuple[Tokenizer, ChatTemplate | None]:
    tokenizer, template, named_tokens = (_from_gguf if checkpoint.is_gguf else _from_folder)(checkpoint)
    template = other_template or template
    return tokenizer, ChatTemplate(template, tokenizer, named_tokens) if template else None


def _checked_build(checkpoint: Checkpoint, build: Callable[[], tokenizers.Tokenizer]) -> tokenizers.Tokenizer:
    try:
        return build()
    except CheckpointError:
        raise
    except BaseException as error:  # the library raises bare Exceptions, and BaseExceptions for Rust's panics
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise
        raise CheckpointError(f"the tokenizer of {checkpoint.path} is damaged: {first_line(error)}") from None


def _from_gguf(checkpoint: Checkpoint) -> tuple[Tokenizer, str, dict[str, str]]:
    metadata = checkpoint.config.under("tokenizer.ggml.")
    if "tokens" not in metadata:
        raise CheckpointError(f"{checkpoint.path} has no tokenizer; convert the model again with one")
    core = _checked_build(checkpoint, lambda: build_tokenizer(metadata))
    ids = {
        role: metadata.count(f"{role}_token_id", low=0)
        for role in ("bos", "eos", "eot", "eom")
        if f"{role}_token_id" in metadata
    }
    bos_by_default = metadata.get("model") == "llama" or metadata.get("pre") in _BOS_BY_DEFAULT
    start = ids.get("bos") if metadata.flag("add_bos_token", bos_by_default) else None
    ends = [token for role, token in ids.items() if role != "bos"]
    ends += [i for i, entry in core.get_added_tokens_decoder().items() if entry.content in _ENDS_OF_TURN]
    named = {f"{role}_token": core.id_to_token(token) or "" for role, token in ids.items()}
    return Tokenizer(core, start, ends), checkpoint.config.text("tokenizer.chat_template", ""), named


def _from_folder(checkpoint: Checkpoint) -> tuple[Tokenizer, str, dict[str, str]]:
    folder = checkpoint.path
    if not (folder / "tokenizer.json").exists():
        raise CheckpointError(f"{folder} has no tokenizer.json; copy it from the model's repo, or use a GGUF file")
    core = _checked_build(checkpoint, lambda: tokenizers.Tokenizer.from_str(read_text(folder / "tokenizer.json")))
    config = read_config(folder / "tokenizer_config.json", optional=True)
    named = {
        key: config.section(key).text("content") if isinstance(config.get(key), dict) else config.text(key)
        for key in ("bos_token", "eos_token", "pad_token", "unk_token")
        if key in config
    }

    # The start token is whichever special token the tokenizer puts before a text.
    probe = core.encode("a", add_special_tokens=True)
    start = probe.ids[0] if probe.special_tokens_mask[:1] == [1] else None
    if start is None and config.flag("add_bos_token", False):
        start = core.token_to_id(named.get("bos_token", ""))
    ends = [core.token_to_id(named.get("eos_token", ""))]
    for source in (checkpoint.config, checkpoint.config.section("text_config"), checkpoint.published_sampling()):
        ends += source.counts("eos_token_id", [], low=-1)

    if (folder / "chat_template.jinja").exists():
        template = read_text(folder / "chat_template.jinja")
    elif isinstance(templates := config.get("chat_template"), list):
        template = next(
            (str(t.get("template")) for t in templates if isinstance(t, dict) and t.get("name") == "default"), ""
        )
    else:
        template = config.text("chat_template", "")
    return Tokenizer(core, start, [token for token in ends if token is not None and token >= 0]), template, named
