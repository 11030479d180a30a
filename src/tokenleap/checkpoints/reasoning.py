"""Finds the tags that a model puts around its reasoning."""

from typing import NamedTuple

MARKERS = (("<think>", "</think>"), ("<|channel>thought", "<channel|>"), ("[THINK]", "[/THINK]"))


class Reasoning(NamedTuple):
    opener: str
    closer: str
    begun: bool  # the prompt holds the opener, so the answer starts as reasoning


def reasoning_after(template_source: str, prompt_end: str) -> Reasoning | None:
    """The tags for the answer that follows `prompt_end`. None if the template has none, or the prompt closed them."""
    prompt_end = prompt_end.rstrip()
    for opener, closer in MARKERS:
        if prompt_end.endswith(opener):
            return Reasoning(opener, closer, begun=True)
        if closer in template_source:
            return None if prompt_end.endswith(closer) else Reasoning(opener, closer, begun=False)
    return None


def reasoning_left_open(template_source: str, begun_answer: str) -> Reasoning | None:
    """The tags for the rest of an answer, if its beginning stops inside the reasoning."""
    for opener, closer in MARKERS:
        if closer in template_source and begun_answer.lstrip().startswith(opener) and closer not in begun_answer:
            return Reasoning(opener, closer, begun=True)
    return None
