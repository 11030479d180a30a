"""Documents for the model to answer from, which only some templates write."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tokenleap.chat.probes import QUESTION, attempt
from tokenleap.checkpoints.chat_template import ChatTemplate, Message
from tokenleap.checkpoints.escaping import joined
from tokenleap.checks import shown
from tokenleap.errors import OptionError

Document = Mapping[str, Any]
_BODY = "ProbeDocument"


def checked_documents(given: object) -> list[Document]:
    if not isinstance(given, list | tuple) or not all(isinstance(each, Mapping | str) for each in given):
        raise OptionError(f'documents should be a list like [{{"title": "...", "text": "..."}}], not {shown(given)}')
    return [{"text": each} if isinstance(each, str) else each for each in given]


def writes_documents(template: ChatTemplate, opening: Sequence[Message], variables: Mapping[str, Any]) -> bool:
    """Whether it writes the body of each, which is its `text`, or else its longest field."""

    def body_key(document: Document) -> str:
        return (
            "text" if document.get("text") else max(document, key=lambda key: len(str(document[key])), default="text")
        )

    documents = [{**each, body_key(each): _BODY} for each in variables["documents"]]
    prompt = attempt(template, [*opening, QUESTION], **{**variables, "documents": documents})
    return prompt.count(_BODY) >= len(documents)


def with_documents_as_text(messages: Sequence[Message], documents: Sequence[Document]) -> list[Message]:
    """They open the first user's message, so that they are no part of what clients share in the prefix cache."""
    texts = ["Use these documents in your answers.", *(_written(at, each) for at, each in enumerate(documents, 1))]
    start = int(messages[0]["role"] == "system")
    rest = list(messages[start:])
    first = rest.pop(0) if rest and rest[0]["role"] == "user" else {"role": "user", "content": ""}
    return [*messages[:start], {**first, "content": joined([*texts, first["content"]], "\n\n")}, *rest]


def _written(number: int, document: Document) -> str:
    def as_text(value: object) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)

    fields = [f"{key}: {as_text(value)}" for key, value in document.items() if key != "text"]
    return joined([f"Document {number}", *fields, as_text(document.get("text", ""))], "\n")
