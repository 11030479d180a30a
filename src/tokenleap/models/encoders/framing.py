"""What a model expects around its texts: special tokens, or for a reranker that is a language model, a template."""

import json
import re
from itertools import groupby
from typing import NamedTuple

from tokenleap.checkpoints.chat_template import ChatTemplate
from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.checkpoints.gguf_tokenizer import start_token
from tokenleap.checkpoints.tokenizer import Tokenizer
from tokenleap.errors import CheckpointError

_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
# Qwen3's reranker was trained on this prompt, which the files of its first release do not hold.
_QWEN3 = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    f"<Instruct>: {_INSTRUCTION}\n<Query>: {{query}}\n<Document>: {{document}}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
_SLOTS = {
    "{query}": "messages[-2].content",
    "{document}": "messages[-1].content",
    _INSTRUCTION: f"messages[0].content if messages[0].role == 'system' else '{_INSTRUCTION}'",
}


class SpecialTokens(NamedTuple):
    """A text is read as before + text + after, and a pair as before + first + between + second + after."""

    before: list[int]
    after: list[int]
    between: list[int]
    second_type: int = 0  # The second text of a pair and the tokens after it have this type.


def special_tokens(checkpoint: Checkpoint, tokenizer: Tokenizer, num_types: int) -> SpecialTokens:
    special = _from_gguf(checkpoint, tokenizer) if checkpoint.is_gguf else _probed(tokenizer)
    return special._replace(second_type=min(special.second_type, num_types - 1))


def reranking_template(checkpoint: Checkpoint, tokenizer: Tokenizer, own: ChatTemplate | None) -> ChatTemplate:
    """A template for messages with the roles `query` and `document`, after an optional `system`."""
    if own and {"query", "document"} <= own.literals:
        return own
    text = checkpoint.config.text("tokenizer.chat_template.rerank", _QWEN3 * (checkpoint.architecture == "qwen3"))
    if "{query}" not in text or "{document}" not in text:
        raise CheckpointError(f"{checkpoint.path} has no template with a query and a document")
    parts = re.split(f"({'|'.join(map(re.escape, _SLOTS))})", text)
    source = "".join(f"{{{{ {_SLOTS.get(part) or json.dumps(part, ensure_ascii=False)} }}}}" for part in parts)
    return ChatTemplate(source, tokenizer, {})


def _probed(tokenizer: Tokenizer) -> SpecialTokens:
    """Sees what tokenizer.json's post-processor adds."""

    def added(second: str | None) -> tuple[list[list[int]], int]:
        found = tokenizer.core.encode("a", second)
        runs: list[list[int]] = [[]]
        for source, group in groupby(zip(found.sequence_ids, found.ids, strict=True), lambda pair: pair[0]):
            runs[-1] += [token for _, token in group if source is None]
            runs += [[]] * (source is not None)
        return [*runs, [], []], max(found.type_ids, default=0)

    (before, after, *_), _ = added(None)
    (_, between, *_), second_type = added("a")
    return SpecialTokens(before, after, between, second_type)


def _from_gguf(checkpoint: Checkpoint, tokenizer: Tokenizer) -> SpecialTokens:
    metadata = checkpoint.config.under("tokenizer.ggml.")

    def token(text: str, *keys: str) -> list[int]:
        key = next((key for key in keys if key in metadata), keys[0])
        return [metadata.count(key, tokenizer.core.token_to_id(text), low=0)]

    if metadata.get("model") == "bert":
        separator = token("[SEP]", "seperator_token_id")  # The format spells it so.
        return SpecialTokens(token("[CLS]", "cls_token_id", "bos_token_id"), separator, separator, 1)
    if checkpoint.architecture == "bert":  # This is RoBERTa or XLM-RoBERTa.
        end = token("</s>", "eos_token_id")
        return SpecialTokens(token("<s>", "bos_token_id"), end, end * 2)
    start = start_token(metadata)
    # Qwen3's embedder and EmbeddingGemma both end a text so, though early files do not say it.
    end = token("<eos>", "eos_token_id") if metadata.flag("add_eos_token", True) else []
    return SpecialTokens([] if start is None else [start], end, [])
