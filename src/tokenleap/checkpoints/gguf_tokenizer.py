"""Builds a `tokenizers.Tokenizer` from GGUF metadata.

The file holds the vocabulary and the merges, but only the name of the pre-tokenizer. The patterns are therefore here.
"""

from typing import NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from tokenleap.checkpoints.config import Config

_UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 2, 3, 4, 5  # values of `token_type`


class _PreTokenizer(NamedTuple):
    pattern: str | None = None  # splits text into words; None stands for GPT-2's pattern
    individual_digits: bool = False
    nfc: bool = False  # text is put in Unicode's NFC form first
    ignore_merges: bool = False  # a word that is in the vocabulary skips the merges


def _word_pattern(letters: str, digits: str) -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_LLAMA3 = _word_pattern(r"\p{L}", r"\p{N}{1,3}")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# By the value of `tokenizer.ggml.pre`.
_PRE_TOKENIZERS = {
    "gpt-2": _PreTokenizer(),
    **dict.fromkeys(["smollm", "starcoder", "refact"], _PreTokenizer(individual_digits=True)),
    **dict.fromkeys(
        ["llama-bpe", "llama3", "llama-v3", "glm4", "smaug-bpe"], _PreTokenizer(_LLAMA3, ignore_merges=True)
    ),
    "dbrx": _PreTokenizer(_LLAMA3),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _PreTokenizer(_word_pattern(r"\p{L}", r"\p{N}"), nfc=True)),
    "qwen35": _PreTokenizer(_word_pattern(r"\p{L}\p{M}", r"\p{N}"), nfc=True),
    **dict.fromkeys(["tekken", "pixtral"], _PreTokenizer(_TEKKEN, ignore_merges=True)),
}


def build_tokenizer(metadata: Config) -> Tokenizer:
    """`metadata` holds the keys under `tokenizer.ggml.`."""
    builders = {"gpt2": _byte_level, "llama": _sentence_piece, "gemma4": _gemma}
    build = builders[metadata.text("model", among=builders)]
    tokens = metadata.texts("tokens")
    token_types = metadata.counts("token_type", [1] * len(tokens))
    if len(token_types) != len(tokens):
        metadata.refuse("token_type", "expected one for each token")
    entries = list(zip(tokens, token_types, strict=True))
    # Converters pad the vocabulary to the embedding's size with tokens that the original lacks.
    while entries and entries[-1][1] == _UNUSED and entries[-1][0].startswith("[PAD"):
        entries.pop()
    core = build(metadata, {token: index for index, (token, _) in reversed(list(enumerate(entries)))})
    core.add_special_tokens(
        [AddedToken(t, normalized=False) for t, token_type in entries if token_type in (_UNKNOWN, _CONTROL)]
    )
    core.add_tokens([AddedToken(t, normalized=False) for t, token_type in entries if token_type == _USER_DEFINED])
    return core


def _listed_merges(metadata: Config) -> list[tuple[str, str]]:
    """Each merge is two tokens with a space between them. The first token may itself be a space."""
    return [(merge[:cut], merge[cut + 1 :]) for merge in metadata.texts("merges", []) for cut in [merge.find(" ", 1)]]


def _byte_level(metadata: Config, vocabulary: dict[str, int]) -> Tokenizer:
    pre = _PRE_TOKENIZERS[metadata.text("pre", "gpt-2", among=_PRE_TOKENIZERS)]
    core = Tokenizer(models.BPE(vocabulary, _listed_merges(metadata), ignore_merges=pre.ignore_merges))
    steps: list[pre_tokenizers.PreTokenizer] = (
        [pre_tokenizers.Digits(individual_digits=True)] if pre.individual_digits else []
    )
    if pre.pattern:
        steps.append(pre_tokenizers.Split(Regex(pre.pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pre.pattern is None))
    core.pre_tokenizer = pre_tokenizers.Sequence(steps)
    if pre.nfc:
        core.normalizer = normalizers.NFC()
    core.decoder = decoders.ByteLevel()
    return core


def _sentence_piece(metadata: Config, vocabulary: dict[str, int]) -> Tokenizer:
    # SentencePiece merges the pair whose result scores highest, so every split of a token into two tokens is a merge.
    scores = metadata.get("scores", [])
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=lambda token: (-scores[vocabulary[token]], vocabulary[token]))
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    return _metaspace_bpe(vocabulary, merges, metadata.flag("add_space_prefix", True))


def _gemma(metadata: Config, vocabulary: dict[str, int]) -> Tokenizer:
    return _metaspace_bpe(vocabulary, _listed_merges(metadata), metadata.flag("add_space_prefix", False))


def _metaspace_bpe(vocabulary: dict[str, int], merges: list[tuple[str, str]], add_space_prefix: bool) -> Tokenizer:
    """BPE in SentencePiece's style: a space is written as ▁, and unknown characters fall back to their bytes."""
    unknown = "<unk>" if "<unk>" in vocabulary else None
    core = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
    core.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁")] * add_space_prefix + [normalizers.Replace(" ", "▁")]
    )
    return core
