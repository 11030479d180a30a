"""Rebuilds a tokenizer from GGUF metadata, which names the way that text is split without spelling it out."""

from typing import NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from tokenleap.checkpoints.config import Config

_UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 2, 3, 4, 5


class _Splitting(NamedTuple):
    pattern: str | None = None  # None: GPT-2's
    lone_digits: bool = False
    composed: bool = False  # text is put in Unicode's NFC form first
    whole_words: bool = False  # a word that is in the vocabulary skips the merges


def _words(letters: str, digits: str) -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_LLAMA3 = _words(r"\p{L}", r"\p{N}{1,3}")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPLITTINGS = {
    "gpt-2": _Splitting(),
    **dict.fromkeys(["smollm", "starcoder", "refact"], _Splitting(lone_digits=True)),
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3", "glm4", "smaug-bpe"], _Splitting(_LLAMA3, whole_words=True)),
    "dbrx": _Splitting(_LLAMA3),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _Splitting(_words(r"\p{L}", r"\p{N}"), composed=True)),
    "qwen35": _Splitting(_words(r"\p{L}\p{M}", r"\p{N}"), composed=True),
    **dict.fromkeys(["tekken", "pixtral"], _Splitting(_TEKKEN, whole_words=True)),
}


def build_core(metadata: Config) -> Tokenizer:
    """`metadata` holds the keys under `tokenizer.ggml.`."""
    builders = {"gpt2": _byte_level, "llama": _sentence_piece, "gemma4": _gemma}
    build = builders[metadata.text("model", among=builders)]
    tokens = metadata.texts("tokens")
    kinds = metadata.counts("token_type", [1] * len(tokens))
    if len(kinds) != len(tokens):
        metadata.refuse("token_type", "expected one for each token")
    entries = list(zip(tokens, kinds, strict=True))
    # Converters fill the embedding's spare rows with tokens that the original vocabulary lacks.
    while entries and entries[-1][1] == _UNUSED and entries[-1][0].startswith("[PAD"):
        entries.pop()
    core = build(metadata, {token: index for index, (token, _) in reversed(list(enumerate(entries)))})
    core.add_special_tokens([AddedToken(t, normalized=False) for t, kind in entries if kind in (_UNKNOWN, _CONTROL)])
    core.add_tokens([AddedToken(t, normalized=False) for t, kind in entries if kind == _USER_DEFINED])
    return core


def _listed_merges(metadata: Config) -> list[tuple[str, str]]:
    return [(merge[:cut], merge[cut + 1 :]) for merge in metadata.texts("merges", []) for cut in [merge.find(" ", 1)]]


def _byte_level(metadata: Config, vocabulary: dict[str, int]) -> Tokenizer:
    splitting = _SPLITTINGS[metadata.text("pre", "gpt-2", among=_SPLITTINGS)]
    core = Tokenizer(models.BPE(vocabulary, _listed_merges(metadata), ignore_merges=splitting.whole_words))
    steps: list[pre_tokenizers.PreTokenizer] = (
        [pre_tokenizers.Digits(individual_digits=True)] if splitting.lone_digits else []
    )
    if splitting.pattern:
        steps.append(pre_tokenizers.Split(Regex(splitting.pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=splitting.pattern is None))
    core.pre_tokenizer = pre_tokenizers.Sequence(steps)
    if splitting.composed:
        core.normalizer = normalizers.NFC()
    core.decoder = decoders.ByteLevel()
    return core


def _sentence_piece(metadata: Config, vocabulary: dict[str, int]) -> Tokenizer:
    # SentencePiece joins the pair whose union scores highest, so every way to cut a token in two is a merge.
    scores = metadata.get("scores", [])
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=lambda token: (-scores[vocabulary[token]], vocabulary[token]))
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    return _with_marked_spaces(vocabulary, merges, metadata.flag("add_space_prefix", True))


def _gemma(metadata: Config, vocabulary: dict[str, int]) -> Tokenizer:
    return _with_marked_spaces(vocabulary, _listed_merges(metadata), metadata.flag("add_space_prefix", False))


def _with_marked_spaces(vocabulary: dict[str, int], merges: list[tuple[str, str]], space_first: bool) -> Tokenizer:
    unknown = "<unk>" if "<unk>" in vocabulary else None
    core = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁")] * space_first + [normalizers.Replace(" ", "▁")])
    return core
