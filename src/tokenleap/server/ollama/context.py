"""The `context` of /api/generate: a list of numbers that a client sends back in order to go on with a conversation.

It has the tokens of the system message, and of each question and answer, with a number past the vocabulary after each.
The next prompt is then written as any chat's is, and a client can put no control token into it.
"""

from collections.abc import Sequence
from itertools import cycle

from tokenleap.checkpoints.chat_template import Message
from tokenleap.engine.text_model import TextModel
from tokenleap.server.body import MAX_OBJECTS
from tokenleap.server.errors import ApiError


def context_of(messages: Sequence[Message], model: TextModel) -> list[int]:
    texts = [""] * (messages[0]["role"] != "system") + [message["content"] for message in messages]
    return [token for text in texts for token in encoded(text, model)]


def encoded(text: str, model: TextModel) -> list[int]:
    return [*model.tokenizer.encode_literal(text), model.vocab_size]


def messages_in(context: Sequence[int], model: TextModel) -> list[Message]:
    if not context:
        return []
    size, tokenizer = model.vocab_size, model.tokenizer
    ends = [index for index, token in enumerate(context) if token == size]
    if (
        context[-1] != size
        or len(ends) % 2 == 0
        or len(ends) > MAX_OBJECTS
        or not 0 <= min(context) <= max(context) <= size
    ):
        raise ApiError(
            "context is not one that this server gave for this model; leave it out to start again", "context"
        )
    # SentencePiece writes a text's first word with a space before it, which is no part of the text.
    added = tokenizer.decode(tokenizer.encode_literal("a")).removesuffix("a")
    spans = zip([-1, *ends], ends, strict=False)
    system, *turns = (tokenizer.decode(context[start + 1 : end]).removeprefix(added) for start, end in spans)
    opening: list[Message] = [{"role": "system", "content": system}] if system else []
    return opening + [{"role": role, "content": text} for role, text in zip(cycle(["user", "assistant"]), turns)]
