"""Builds a `tokenizers.Tokenizer` from GGUF metadata."""

from typing import NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from tokenleap.checkpoints.config import Config

_UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 2, 3, 4, 5  # These are values of `token_type`.
_KEEP_SPACE = ("<unk>", "<s>", "<|endoftext|>")
# GGUF metadata does not list all of a model's end tokens, so tokens with these texts also end an answer.
_ENDS_OF_TURN = {
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>", "<end_of_turn>"),
    *("<turn|>", "<|tool_response>", "<eos>", "<|return|>", "<|call|>"),
}


class PreTokenizer(NamedTuple):
    """What a value of `tokenizer.ggml.pre` stands for. The file holds only that name."""

    patterns: tuple[str, ...]  # Each pattern in turn cuts the pieces further, before and after its matches.
    nfc: bool = False  # Text is put in Unicode's NFC form first.
    ignore_merges: bool = False  # A word that is in the vocabulary skips the merges.
    bos: bool = False  # Text begins with the start token, unless the file says otherwise.


_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS, _NUMBER = r"\p{N}", r"\p{N}{1,3}", r"\p{N}+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, ending: str = "", *, among: str = "", after_marks: str = r"\r\n/") -> str:
    """A capital letter starts a new word."""
    upper, lower = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{among}]", rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{among}]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[{after_marks}]*|{_SPACES}"


_LLAMA3, _QWEN2 = _words(_DIGITS), _words(_DIGIT)
_KANA_AND_HAN = r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+"
_HAN_AND_HANGUL = r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+"
_FINNISH = r" ?[^(\s|.,!?\x{2026}\x{3002}\x{FF0C}\x{3001}\x{964}\x{6D4}\x{60C})]+"
_DEEPSEEK_LLM = (
    r"[\r\n]",
    # The cased letters, less some scripts and later additions to Unicode.
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C8A}\x{2D00}-\x{2D2D}\x{A790}-\x{AB68}"
    r"\x{10570}-\x{105BC}\x{16E40}-\x{1DF2A}]]+",
    r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+",
    r"\s+\z",
    _HAN_AND_HANGUL,
    _NUMBER,
)
_DEEPSEEK_V3 = (
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}"
)
_YOUTU = (
    r"[\x{AC00}-\x{D7A3}\x{3131}-\x{318E}]+|[\x{FF01}\x{2026}\x{201C}\x{201D}\x{2018}\x{2019}\x{2014}\x{FF1A}\x{FF1B}"
    rf"\x{{FF0C}}\x{{3001}}-\x{{303F}}\x{{FE30}}-\x{{FE4F}}]+|[\x{{3105}}-\x{{312F}}]+|{_KANA_AND_HAN}"
)
_KIMI = r"\p{Han}+|" + _cased_words(_DIGITS, f"{_CONTRACTION}?", among=r"&&[^\p{Han}]", after_marks=r"\r\n")
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"

_BY_NAMES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, _NUMBER, "[0-9]{3}")),
    "gpt-2 phi-2 gigachat a.x-4.0 mellum trillion granite-docling exaone4 olmo mpt": PreTokenizer((_GPT2,)),
    "roberta-bpe": PreTokenizer((_GPT2,)),
    "smollm starcoder refact minerva-7b mellum2 exaone command-r": PreTokenizer((_DIGIT, _GPT2)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": PreTokenizer((_LLAMA3,), ignore_merges=True, bos=True),
    "glm4 glm5 smaug-bpe": PreTokenizer((_LLAMA3,), ignore_merges=True),
    "dbrx chatglm-bpe": PreTokenizer((_LLAMA3,)),
    "minicpm5": PreTokenizer((_DIGITS, _words(_NUMBER)), ignore_merges=True),
    "qwen2 deepseek-r1-qwen f2llmv2": PreTokenizer((_QWEN2,), nfc=True),
    "kormo domyn-edge megrez solar-open stablelm2 hunyuan": PreTokenizer((_QWEN2,)),
    "qwen35": PreTokenizer((_words(_DIGIT, r"\p{L}\p{M}"),), nfc=True),
    "ufakzeka": PreTokenizer((_QWEN2.removeprefix(f"{_CONTRACTION}|"),)),
    "seed-coder": PreTokenizer((_QWEN2.replace(r"]+[\r\n]*", "]+"),)),
    "tekken pixtral": PreTokenizer((_cased_words(_DIGIT),), ignore_merges=True, bos=True),
    "tekken-num3": PreTokenizer((_cased_words(_THOUSANDS),), ignore_merges=True, bos=True),
    "gpt-4o llama4 kanana2 talkie": PreTokenizer((_cased_words(_DIGITS, f"{_CONTRACTION}?"),)),
    "youtu": PreTokenizer((_YOUTU, _cased_words(_DIGIT, f"{_CONTRACTION}?")), ignore_merges=True),
    "kimi-k2": PreTokenizer((_KIMI,)),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _HAN_AND_HANGUL, _DIGIT)),
    "deepseek-v3 joyai-llm hunyuan-dense": PreTokenizer((_DIGITS, _KANA_AND_HAN, _DEEPSEEK_V3)),
    "poro-chat": PreTokenizer((_FINNISH,)),
    "viking": PreTokenizer((_FINNISH, _DIGIT)),
}
_PRE_TOKENIZERS = {name: pre for names, pre in _BY_NAMES.items() for name in names.split()}
_METASPACE = ("gemma4", "sarvam-moe", "domyn-small")  # These merge characters, not bytes, and never split words.


def start_token(metadata: Config) -> int | None:
    """The token that goes before raw text. Gemma 4 needs it, though early files say otherwise."""
    model, pre = metadata.get("model"), _PRE_TOKENIZERS.get(metadata.text("pre", ""))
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
    builders = {"gpt2": _byte_level, "llama": _sentence_piece, "gemma4": _gemma, "bert": _word_piece, "t5": _unigram}
    build = builders[metadata.text("model", among=builders)]
    tokens = metadata.texts("tokens")
    token_types = metadata.counts("token_type", [1] * len(tokens))
    if len(token_types) != len(tokens):
        metadata.refuse("token_type", "expected one for each token")
    entries = list(zip(tokens, token_types, strict=True))
    # Converters pad the vocabulary to the embedding's size with tokens that the original lacks.
    while entries and entries[-1][1] == _UNUSED and entries[-1][0].startswith("[PAD"):
        entries.pop()
    if build is _word_piece:
        entries = [(_as_word_piece(token, token_type), token_type) for token, token_type in entries]
    core = build(metadata, {token: index for index, (token, _) in reversed(list(enumerate(entries)))})
    # Phi-3's own tokenizer drops the white space after an added token.
    eats_space = architecture == "phi3" and build is _sentence_piece
    special = [t for t, token_type in entries if token_type in (_UNKNOWN, _CONTROL) or t in _ENDS_OF_TURN]
    plain = [t for t, token_type in entries if token_type == _USER_DEFINED and t not in _ENDS_OF_TURN]
    for add, texts in ((core.add_special_tokens, special), (core.add_tokens, plain)):
        normalized = build is _word_piece and texts is plain
        add([AddedToken(t, normalized=normalized, rstrip=eats_space and t not in _KEEP_SPACE) for t in texts])
    return core


def _listed_merges(metadata: Config) -> list[tuple[str, str]]:
    """Each merge is two tokens with a space between them. The first token may itself be a space."""
    return [(merge[:cut], merge[cut + 1 :]) for merge in metadata.texts("merges", []) for cut in [merge.find(" ", 1)]]


def _byte_level(metadata: Config, vocabulary: dict[str, int]) -> Tokenizer:
    name = metadata.text("pre", "gpt-2", among=[*_PRE_TOKENIZERS, *_METASPACE])
    if name in _METASPACE:
        return _gemma(metadata, vocabulary)
    pre = _PRE_TOKENIZERS[name]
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


def _as_word_piece(token: str, token_type: int) -> str:
    """GGUF marks the pieces that start a word, with ▁, and WordPiece those that continue one, with ##."""
    if token.startswith("▁") and len(token) > 1:
        return token[1:]
    is_tag = token_type in (_UNKNOWN, _CONTROL) or (token.startswith("[") and token.endswith("]"))
    return token if is_tag else f"##{token}"


def _word_piece(metadata: Config, vocabulary: dict[str, int]) -> Tokenizer:
    unknown = metadata.count("unknown_token_id", vocabulary.get("[UNK]"), low=0)
    core = Tokenizer(models.WordPiece(vocabulary, unk_token={v: k for k, v in vocabulary.items()}[unknown]))
    lowercase = metadata.flag("normalizer.lowercase", True)  # Older files do not say, and are of uncased models.
    strip_accents = metadata.flag("normalizer.strip_accents", lowercase)
    core.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    core.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return core


def _unigram(metadata: Config, vocabulary: dict[str, int]) -> Tokenizer:
    """SentencePiece's other model, which takes the split with the highest sum of scores. XLM-RoBERTa has it."""
    count = max(vocabulary.values()) + 1
    pieces = list(zip(metadata.texts("tokens")[:count], metadata.get("scores", [])[:count], strict=True))
    core = Tokenizer(models.Unigram(pieces, metadata.count("unknown_token_id", vocabulary.get("<unk>"), low=0)))
    if table := metadata.get("precompiled_charsmap"):  # Its bytes may be stored with a sign.
        core.normalizer = normalizers.Precompiled(bytes(byte & 255 for byte in table))
    scheme = "always" if metadata.flag("add_space_prefix", True) else "never"
    words = [pre_tokenizers.WhitespaceSplit()] if scheme == "always" else []
    core.pre_tokenizer = pre_tokenizers.Sequence([*words, pre_tokenizers.Metaspace(prepend_scheme=scheme)])
    return core
