"""Small tokenizers that cut text as those of real families do, trained here on a few lines."""

import json
from functools import cache

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, trainers

from support import tiny
from tokenleap.checkpoints.tokenizer import Tokenizer

SIZE = 640  # none has more tokens
WORDS = ["the", " the", " there", " neighbour", " neigh", "bour", " return", "def", " x", "It", " It", "'s", "a"]
DIGITS = ["1", "12", "123", "2024", " 7", "3.14", "000"]
SPACES = [" ", "  ", "    ", "\n", "\n\n", "\n    ", "\n        ", "\t", " \n"]
MARKS = [".", ",", ":", ":\n", ".\n\n", "(", ")", "):", " =", "**", " -"]
SCRIPTS = ["é", " café", "你好", "世界", "。", " привет", "مرحبا", "🙂", "👍🏽"]
FRAGMENTS = WORDS + DIGITS + SPACES + MARKS + SCRIPTS
_LLAMA3 = r"'s|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
STYLES = ["llama3", "gemma", "llama2", "smollm"]


def _corpus(style):
    fragments = [f for f in FRAGMENTS if f != " neighbour"] if style == "llama2" else FRAGMENTS
    latin = [f for f in fragments if f.isascii() or style in ("llama3", "gemma")]  # the others spell these in bytes
    return [f"{fragment}{after}" for fragment in latin for after in ("", " a", "a")]


@cache
def tokenizer(style):
    """llama3 joins line breaks to punctuation and digits to each other, and smollm line breaks to the indentation.

    gemma and llama2 are SentencePiece vocabularies with byte tokens, and llama2 puts a space before a text.
    """
    if style in ("llama3", "smollm"):
        core = tokenizers.Tokenizer(models.BPE())
        first = pre_tokenizers.Split(Regex(_LLAMA3), "isolated") if style == "llama3" else pre_tokenizers.Digits(True)
        spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=style == "smollm")
        core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence([first, spelling]), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        core.train_from_iterator(_corpus(style), trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    else:
        learner = tokenizers.Tokenizer(models.BPE())
        learner.normalizer = normalizers.Replace(" ", "▁")
        learner.pre_tokenizer = pre_tokenizers.Split(
            Regex(r"▁?\p{L}+|▁+|\n+|." if style == "gemma" else r"▁?\p{L}+|▁+|\n|."), "isolated"
        )
        learner.train_from_iterator(_corpus(style), trainers.BpeTrainer(show_progress=False))
        learnt = json.loads(learner.to_str())["model"]
        tokens = [f"<0x{byte:02X}>" for byte in range(256)] + sorted(learnt["vocab"], key=learnt["vocab"].get)
        merges = [tuple(pair) for pair in learnt["merges"]]
        core = tokenizers.Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, merges, byte_fallback=True))
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁")] * (style == "llama2") + [learner.normalizer])
    core.add_special_tokens(tiny.SPECIAL)
    core.add_tokens(["<think>", "</think>"])
    assert core.get_vocab_size() <= SIZE
    return Tokenizer(core, None, [core.token_to_id("<|im_end|>")])
