"""Loads a checkpoint's tokenizer, end tokens and chat template, from a folder or from GGUF metadata."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from tokenleap.checkpoints.chat_template import ChatTemplate
from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.checkpoints.config import Config, read_config, read_text
from tokenleap.checkpoints.gguf_tokenizer import build_tokenizer, end_tokens, start_token
from tokenleap.checkpoints.tokenizer import Tokenizer
from tokenleap.errors import CheckpointError, first_line

_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_GGUF_ROLES = {"bos": "bos", "eos": "eos", "eot": "eot", "eom": "eom", "pad": "padding", "unk": "unknown"}

_BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


class _TextParts(NamedTuple):
    tokenizer: Tokenizer
    template_source: str
    named_tokens: dict[str, str]


def load_text(checkpoint: Checkpoint, other_template: str = "") -> tuple[Tokenizer, ChatTemplate | None]:
    tokenizer, template, named_tokens = (_from_gguf if checkpoint.is_gguf else _from_folder)(checkpoint)
    template = other_template or template
    return tokenizer, ChatTemplate(template, tokenizer, named_tokens) if template else None


def load_encoder_text(checkpoint: Checkpoint) -> tuple[Tokenizer, ChatTemplate | None]:
    """Like `load_text`, with the changes that transformers' classes for BERT and XLM-RoBERTa make to tokenizer.json."""
    tokenizer, template = load_text(checkpoint)
    core, normalizer, splitter = tokenizer.core, tokenizer.core.normalizer, tokenizer.core.pre_tokenizer
    if isinstance(normalizer, normalizers.BertNormalizer) and not checkpoint.is_gguf:
        config = read_config(checkpoint.path / "tokenizer_config.json", optional=True)
        for key, option in _BERT_OPTIONS.items():
            if key in config:
                setattr(normalizer, option, config.flag(key))
    is_unigram = isinstance(core.model, tokenizers.models.Unigram)
    if is_unigram and isinstance(splitter, pre_tokenizers.Metaspace) and splitter.prepend_scheme == "always":
        # Without this, white space at the end of a text would be a token.
        core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), splitter])
    return tokenizer, template


def template_source(checkpoint: Checkpoint) -> str:
    """The chat template's text, or "" if there is none. No tokenizer is built."""
    if checkpoint.is_gguf:
        return _by_tools(*(checkpoint.config.text(f"tokenizer.chat_template{name}", "") for name in ("", ".tool_use")))
    return _template(checkpoint.path, read_config(checkpoint.path / "tokenizer_config.json", optional=True))


def _checked_build(checkpoint: Checkpoint, build: Callable[[], tokenizers.Tokenizer]) -> tokenizers.Tokenizer:
    try:
        return build()
    except CheckpointError:
        raise
    except BaseException as error:  # The library raises bare Exceptions, and BaseExceptions for Rust's panics.
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise
        raise CheckpointError(f"the tokenizer of {checkpoint.path} is damaged: {first_line(error)}") from None


def _from_gguf(checkpoint: Checkpoint) -> _TextParts:
    metadata = checkpoint.config.under("tokenizer.ggml.")
    if "tokens" not in metadata:
        raise CheckpointError(f"{checkpoint.path} has no tokenizer; convert the model again with one")
    core = _checked_build(checkpoint, lambda: build_tokenizer(metadata, checkpoint.architecture))
    ids = {
        role: metadata.count(f"{key}_token_id", low=0, high=2**32 - 1)
        for role, key in _GGUF_ROLES.items()
        if f"{key}_token_id" in metadata
    }
    named = {f"{role}_token": core.id_to_token(token) or "" for role, token in ids.items()}
    tokenizer = Tokenizer(core, start_token(metadata), end_tokens(metadata, core))
    return _TextParts(tokenizer, template_source(checkpoint), named)


def _from_folder(checkpoint: Checkpoint) -> _TextParts:
    folder = checkpoint.path
    if not (folder / "tokenizer.json").exists():
        raise CheckpointError(f"{folder} has no tokenizer.json; copy it from the model's repo, or use a GGUF file")
    core = _checked_build(checkpoint, lambda: tokenizers.Tokenizer.from_str(read_text(folder / "tokenizer.json")))
    config = read_config(folder / "tokenizer_config.json", optional=True)
    if "added_tokens_decoder" not in config:  # Older versions of transformers kept the names in a file of their own.
        config = config.overlaid(read_config(folder / "special_tokens_map.json", optional=True).values)
    extras = config.get("extra_special_tokens")
    names = config.overlaid(extras if isinstance(extras, dict) else {})
    named = {
        key: _token(names, key, value).content
        for key, value in names.values.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }
    _checked_build(checkpoint, lambda: _with_listed_tokens(core, folder, config, named))

    # The start token is whichever special token the tokenizer puts before a text.
    probe = core.encode("a", add_special_tokens=True)
    start = probe.ids[0] if probe.special_tokens_mask[:1] == [1] else None
    if start is None and config.flag("add_bos_token", False):
        start = core.token_to_id(named.get("bos_token", ""))
    ends = [core.token_to_id(named.get("eos_token", ""))]
    for source in (checkpoint.config, checkpoint.config.section("text_config"), checkpoint.published_sampling()):
        ends += source.counts("eos_token_id", [], low=-1)

    if core.token_to_id("<|return|>") in ends:  # gpt-oss's first configs left out the token that ends a call.
        ends.append(core.token_to_id("<|call|>"))

    return _TextParts(
        Tokenizer(core, start, [token for token in ends if token is not None and token >= 0]),
        _template(folder, config),
        named,
    )


def _with_listed_tokens(
    core: tokenizers.Tokenizer, folder: Path, config: Config, named: dict[str, str]
) -> tokenizers.Tokenizer:
    """Adds the tokens that the other files list and tokenizer.json lacks, in the order that transformers does."""
    extras = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    special = [*named.values(), *(extras if isinstance(extras, list) else [])]
    special = [_token(config, "extra_special_tokens", each).content for each in special]
    if "added_tokens_decoder" in config:
        entries = config.section("added_tokens_decoder").values
        listed = [_token(config, "added_tokens_decoder", entries[key]) for key in sorted(entries, key=int)]
    else:
        ids = read_config(folder / "added_tokens.json", optional=True).values
        listed = [tokenizers.AddedToken(text, special=text in special) for text in sorted(ids, key=ids.__getitem__)]
    known = {token.content: token for token in core.get_added_tokens_decoder().values()}
    if "added_tokens_decoder" in config:  # Its options replace those in tokenizer.json.
        listed = [token for token in listed if repr(token) != repr(known.get(token.content))]
    else:
        listed = [token for token in listed if token.content not in known]
    for token in listed:
        token.special = token.special or token.content in named.values()
    present = known.keys() | {token.content for token in listed}
    listed += [tokenizers.AddedToken(text, special=True) for text in special if text and text not in present]
    if listed:
        core.add_tokens(listed)
    return core


def _token(config: Config, key: str, entry: Any) -> tokenizers.AddedToken:
    """A token is written as its text, or as an object with its text and its options."""
    if not isinstance(entry, str | dict):
        config.refuse(key, "expected a token's text, or an object with its content")
    token = Config({"content": entry} if isinstance(entry, str) else entry, config.origin)
    options = {name: token.flag(name) for name in _TOKEN_OPTIONS if name in token}
    return tokenizers.AddedToken(token.text("content"), **options)


def _template(folder: Path, config: Config) -> str:
    paths = [folder / "chat_template.jinja", folder / "additional_chat_templates/tool_use.jinja"]
    if any(path.exists() for path in paths):
        return _by_tools(*(read_text(path) if path.exists() else "" for path in paths))
    templates = config.get("chat_template")
    if isinstance(templates, list):
        templates = {str(each.get("name")): each.get("template") for each in templates if isinstance(each, dict)}
    if isinstance(templates, dict):
        return _by_tools(*(Config(templates, config.origin).text(name, "") for name in ("default", "tool_use")))
    processors = read_config(folder / "chat_template.json", optional=True)  # Multimodal models keep it there.
    return config.text("chat_template", "") or processors.text("chat_template", "")


def _by_tools(default: str, tool_use: str) -> str:
    """One template that chooses as transformers does. Jinja drops a template's last line break, so that goes here."""
    if not (default and tool_use):
        return default or tool_use
    first, second = ("{{ '' }}" + source.removesuffix("\n") + "{{ '' }}" for source in (tool_use, default))
    return f"{{% if tools %}}{first}{{% else %}}{second}{{% endif %}}"
