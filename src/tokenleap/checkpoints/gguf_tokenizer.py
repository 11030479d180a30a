"""Builds a `tokenizers.Tokenizer` from GGUF metadata."""

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from tokenleap.checkpoints.config import Config
from tokenleap.checkpoints.pre_tokenizers import BYTE_LEVEL, METASPACE

_UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 2, 3, 4, 5  # These are values of `token_type`.


_KEEP_SPACE = ("<unk>", "<s>", "<|endoftext|>")
# GGUF metadata does not list all of a model's end tokens, so tokens with these texts also end an answer.
_ENDS_OF_TURN = {
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>", "<end_of_turn>"),
    *("<turn|>", "<|tool_response>", "<eos>", "<|return|>", "<|call|>"),
}


def start_token(metadata: Config) -> int | None:
    """The token that goes before raw text. Gemma 4 needs it, though early files say otherwise."""
    model, pre = metadata.get("model"), BYTE_LEVEL.get(metadata.text("pre", ""))
    by_default = model == "llama" or bool(pre and pre.bos)
    wanted = "gemma4" in (model, metadata.get("pre")) or metadata.flag("add_bos_token", by_default)
    return metadata.count("bos_token_id", low=0) if wanted and "bos_token_id" in metadata else None


def end_tokens(metadata: Config, core: Tokenizer) -> list[int]:
    added = {entry.content: token for token, entry in core.get_added_tokens_decoder().items()}
    ends = [token for key in ("eos_token_id", "eot_token_id", "eom_token_id") for token in metadata.counts(key, [])]
    ends += metadata.counts("eos_token_ids", []) + [added[text] for text in _ENDS_OF_TURN & added.keys()]
    in_harmony = "<|return|>" in added and "<|call|>" in added  # In Harmony, <|end|> ends a message but not the answer.
    return [token for token in ends if not (in_harmony and token == added.get("<|end|>"))]


def build_tokenizer(metadata: Config, architecture: str) -> Tokenizer:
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
    # Phi-3's own tokenizer drops the white space after an added token.
    eats_space = architecture == "phi3" and build is _sentence_piece
    special = [t for t, token_type in entries if token_type in (_UNKNOWN, _CONTROL) or t in _ENDS_OF_TURN]
    plain = [t for t, token_type in entries if token_type == _USER_DEFINED and t not in _ENDS_OF_TURN]
    for add, texts in ((core.add_special_tokens, special), (core.add_tokens, plain)):
        add([AddedToken(t, normalized=False, rstrip=eats_space and t not in _KEEP_SPACE) for t in texts])
    return core


def _listed_merges(metadata: Config) -> list[tuple[str, str]]:
    """Each merge is two tokens with a space between them. The first token may itself be a space."""
    return [(merge[:cut], merge[cut + 1 :]) for merge in metadata.texts("merges", []) for cut in [merge.find(" ", 1)]]


def _byte_level(metadata: Config, vocabulary: dict[str, int]) -> Tokenizer:
    name = metadata.text("pre", "gpt-2", among=[*BYTE_LEVEL, *METASPACE])
    if name in METASPACE:
        return _gemma(metadata, vocabulary)
    pre = BYTE_LEVEL[name]
    core = Tokenizer(models.BPE(vocabulary, _listed_merges(metadata), ignore_merges=pre.ignore_merges))
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns]
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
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
