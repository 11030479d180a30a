"""Finds the turns of a conversation in a prompt that a chat template wrote.

The template is asked how it opens a turn, so no family needs a table here. Working from the prompt, and not from its
messages, keeps what the template added: tool definitions, and earlier calls in the form that the target will repeat.
"""

import re
from contextlib import suppress
from os.path import commonprefix

from tokenleap.checkpoints.chat_template import ChatTemplate, Message
from tokenleap.checkpoints.tokenizer import Tokenizer
from tokenleap.errors import PromptError

_SYSTEM, _QUESTION, _ANSWER, _SECOND_QUESTION = (f"Probe{word}Text" for word in ("System", "User", "Answer", "Later"))


class TurnSplitter:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        system = {"role": "system", "content": _SYSTEM}
        first, *later = (
            {"role": role, "content": text}
            for role, text in (("user", _QUESTION), ("assistant", _ANSWER), ("user", _SECOND_QUESTION))
        )
        before_user, before_assistant = [], []
        self._preambles = []  # The template writes one of these before the first message, of either role.
        for opening in ([], [system]):
            for think in (False, True):
                with suppress(PromptError):  # Some templates take no system message.
                    # The text is tokenised as prompts are, since SentencePiece adds a space after each marker.
                    text = tokenizer.decode(template.encode([*opening, first, *later], enable_thinking=think))
                    parts = re.split(f"{_QUESTION}|{_ANSWER}|{_SECOND_QUESTION}", text)
                    if len(parts) == 4:
                        self._preambles.append(parts[0].partition(_SYSTEM)[0])
                        before_user += [parts[2], parts[0].rpartition(_SYSTEM)[2]][: 2 - len(opening)]
                        before_assistant += [parts[1], parts[3]]
        self._user = _common_start([text[::-1] for text in before_user])[::-1].strip()
        self._assistant = _common_start(before_assistant).strip()

    def split(self, prompt: str) -> list[Message]:
        """The messages, of which the last is the answer so far. Empty unless the prompt ends in an answer."""
        if not self._user or not self._assistant:
            return []
        preamble, *parts = re.split(f"({re.escape(self._assistant)}|{re.escape(self._user)})", prompt)
        if self._user not in parts or parts[-2] != self._assistant:
            return []
        own_words = max(len(_common_start([preamble, known])) for known in self._preambles)
        roles = ["system", *("user" if opener == self._user else "assistant" for opener in parts[::2])]
        contents = [preamble[own_words:], *parts[1::2]]
        return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]


def _common_start(texts: list[str]) -> str:
    return commonprefix(texts)  # noqa: RUF071 (these are not paths)
