"""Tells a template whether to reason and how hard, and finds out whether it listens."""

from collections.abc import Mapping, Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

from tokenleap.chat.probes import QUESTION, attempt, remembered
from tokenleap.checkpoints.chat_template import ChatTemplate, Message
from tokenleap.checkpoints.harmony import EFFORTS

_SCALE = ("minimal", "low", "medium", "high", "xhigh", "max")
_VARIABLES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
_OFF = ("none", "no_think")


class _Levels(NamedTuple):
    variable: str
    names: Sequence[str]  # These are in the order of `_SCALE`.
    off: str | None  # This level stands for no reasoning.
    off_by_default: bool


def reasoning_variables(template: ChatTemplate, think: bool | None, effort: str | None) -> dict[str, Any]:
    variables: dict[str, Any] = {} if think is None else {"enable_thinking": think}
    if (think is None and effort is None) or not (levels := remembered(template, "levels", lambda: _levels(template))):
        return variables
    effort = (effort or "").strip().lower()
    if think is False:
        return variables | ({levels.variable: levels.off} if levels.off else {})
    if think and effort not in _SCALE and levels.off_by_default:
        effort = "medium"
    if effort in _SCALE and levels.names:  # Of two levels that are as near, the higher one wins.
        wanted = _SCALE.index(effort)
        variables[levels.variable] = min(reversed(levels.names), key=lambda name: abs(_SCALE.index(name) - wanted))
    return variables


def switch_warnings(
    template: ChatTemplate, messages: Sequence[Message], variables: Mapping[str, Any], *, think: bool
) -> list[str]:
    """Says so if the template has a switch for reasoning, and with these messages it is stuck the other way."""

    def both(given: Sequence[Message], others: Mapping[str, Any]) -> list[str]:
        return [
            attempt(template, given, **{**others, **reasoning_variables(template, on, None)}) for on in (True, False)
        ]

    on, off = remembered(template, "switch", lambda: both([QUESTION], {}))
    if on == off:
        return []
    prompt, other = both(messages, {**variables, "add_generation_prompt": True})
    if prompt != other or not prompt or _reasons(prompt, on, off) == think:
        return []
    return [
        f"reasoning is {'off' if think else 'on'}: the model's chat template cannot switch it "
        f"{'on' if think else 'off'} with this system message, or with these tools or documents"
    ]


def _reasons(prompt: str, on: str, off: str) -> bool:
    """Whether the prompt has what only `on` has, and lacks what only `off` has. The answer's header tells best."""
    header_on, header_off = (each.rpartition(QUESTION["content"])[2] for each in (on, off))
    if header_on != header_off:
        return prompt.endswith(header_on) if len(header_on) > len(header_off) else not prompt.endswith(header_off)
    start = len(commonprefix([on, off]))  # noqa: RUF071 (these are not paths)
    end = len(commonprefix([on[start:][::-1], off[start:][::-1]]))  # noqa: RUF071
    only_on, only_off = on[start : len(on) - end], off[start : len(off) - end]
    return only_on in prompt if len(only_on) > len(only_off) else only_off not in prompt


def _levels(template: ChatTemplate) -> _Levels | None:
    """A template's levels are those that it names and accepts."""
    variable = next((name for name in _VARIABLES if name in template.source), None)
    if variable is None:
        return None

    def prompt_at(level: str | None) -> str:
        return attempt(template, [QUESTION], enable_thinking=True, **({variable: level} if level else {}))

    default, unknown = prompt_at(None), prompt_at("ProbeLevel")
    named = {level: prompt for level in (*_SCALE, *_OFF) if level in template.literals and (prompt := prompt_at(level))}
    off = next((level for level in _OFF if named.get(level, unknown) != unknown), None)
    names = {*named} & {*_SCALE}
    if "ProbeLevel" in unknown:  # It writes any word, as gpt-oss's does, and gets that model's levels.
        names |= {*EFFORTS.values()}
    elif names and unknown and unknown not in named.values():  # It names only the levels above its ordinary one.
        names |= {*_SCALE[: min(map(_SCALE.index, names))]}
    return _Levels(variable, sorted(names, key=_SCALE.index), off, off is not None and named[off] == default)
