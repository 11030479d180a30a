"""Loads a checkpoint's tokenizer, end tokens and chat template, from a folder or from GGUF metadata."""

from collections.abc import Callable

import tokenizers

from tokenleap.checkpoints.chat_template import ChatTemplate
from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.checkpoints.config import read_config, read_text
from tokenleap.checkpoints.gguf_tokenizer import build_tokenizer, end_tokens, start_token
from tokenleap.checkpoints.tokenizer import Tokenizer
from tokenleap.errors import CheckpointError, first_line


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
    core = _checked_build(checkpoint, lambda: build_tokenizer(metadata, checkpoint.architecture))
    ids = {
        role: metadata.count(f"{role}_token_id", low=0)
        for role in ("bos", "eos", "eot", "eom")
        if f"{role}_token_id" in metadata
    }
    named = {f"{role}_token": core.id_to_token(token) or "" for role, token in ids.items()}
    tokenizer = Tokenizer(core, start_token(metadata), end_tokens(metadata, core))
    return tokenizer, checkpoint.config.text("tokenizer.chat_template", ""), named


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

    if core.token_to_id("<|return|>") in ends:  # gpt-oss's first configs left out the token that ends a call
        ends.append(core.token_to_id("<|call|>"))

    if (folder / "chat_template.jinja").exists():
        template = read_text(folder / "chat_template.jinja")
    elif isinstance(templates := config.get("chat_template"), list):
        template = next(
            (str(t.get("template")) for t in templates if isinstance(t, dict) and t.get("name") == "default"), ""
        )
    else:
        processors = read_config(folder / "chat_template.json", optional=True)  # where multimodal models keep it
        template = config.text("chat_template", "") or processors.text("chat_template", "")
    return Tokenizer(core, start, [token for token in ends if token is not None and token >= 0]), template, named
