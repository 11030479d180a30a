"""A conversation's tokens, and the places in them where other prompts are likely to part."""

from collections.abc import Sequence
from typing import NamedTuple

from tokenleap.backends.cache import common_prefix
from tokenleap.chat.fitting import Fitted, fit
from tokenleap.chat.limits import refuse_if_huge
from tokenleap.chat.requests import ChatRequest
from tokenleap.checkpoints.chat_template import ChatTemplate, Message
from tokenleap.engine.request import ResumePoint
from tokenleap.engine.text_model import TextModel
from tokenleap.errors import PromptError


class ChatPrompt(NamedTuple):
    template: ChatTemplate
    request: ChatRequest
    fitted: Fitted
    tokens: list[int]

    def resume_points(self) -> set[ResumePoint]:
        """Other conversations part where the user first speaks, and an edit at the last message.

        The next turn parts where the answer's header begins, which a thinking template writes differently once the turn
        is over.
        """
        messages = self.fitted.messages

        def start_of(index: int) -> int:
            other = "B" if messages[index]["content"].startswith("A") else "A"
            return self._shared_with([*messages[:index], {**messages[index], "content": other}])

        first = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
        passing = (self._shared_with(messages), start_of(len(messages) - 1))
        return {ResumePoint(start_of(first), lasting=True), *(ResumePoint(at, lasting=False) for at in passing)}

    def _shared_with(self, messages: Sequence[Message]) -> int:
        try:
            other = self.template.encode(messages, **self.fitted.variables | {"add_generation_prompt": False})
        except PromptError:  # A template may refuse any conversation.
            return 0
        return common_prefix(other, self.tokens[:-1])


def encode_chat(model: TextModel, request: ChatRequest) -> ChatPrompt:
    if (template := model.template) is None:
        raise PromptError(
            f"{model.name} has no chat template; give it one with --chat-template, or raw text (--raw with `run`)"
        )
    try:
        fitted = fit(template, request)
        refuse_if_huge(model, template.render(fitted.messages, **fitted.variables))
        return ChatPrompt(template, request, fitted, template.encode(fitted.messages, **fitted.variables))
    except RecursionError:
        raise PromptError("a message or a tool is nested too deeply") from None
