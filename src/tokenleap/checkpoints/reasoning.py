"""Finds the tags that a model puts around its reasoning."""

from typing import NamedTuple

from tokenleap.checkpoints import harmony

MARKERS = (("<think>", "</think>"), ("<|channel>thought", "<channel|>"), ("[THINK]", "[/THINK]"))


class Reasoning(NamedTuple):
    opener: str
    closer: str
    begun: bool  # The prompt holds the opener, so the answer starts as reasoning.
    answer_header: str = ""  # Harmony puts it before the answer, with or without reasoning.
    answer_tags: tuple[str, str] | None = None  # Granite 3 puts them around an answer that follows reasoning.


def reasoning_after(template_source: str, prompt_end: str) -> Reasoning | None:
    """The tags for the answer that follows `prompt_end`. None if the template has none, or the prompt closed them."""
    prompt_end = prompt_end.rstrip()
    if harmony.is_harmony(template_source):
        in_header = prompt_end.endswith(harmony.START)
        return Reasoning(harmony.ANALYSIS, harmony.NEXT, False, answer_header=harmony.FINAL) if in_header else None
    if begun := next((markers for markers in MARKERS if prompt_end.endswith(markers[0])), None):
        return Reasoning(*begun, begun=True)
    tags = reasoning_tags(template_source)
    return None if tags and prompt_end.endswith(tags.closer) else tags


def reasoning_tags(template_source: str) -> Reasoning | None:
    """The tags that the model may write even where its reasoning is off."""
    answer_tags = ("<response>", "</response>") if "<response></response>" in template_source else None
    markers = next((markers for markers in MARKERS if markers[1] in template_source), None)
    return Reasoning(*markers, begun=False, answer_tags=answer_tags) if markers else None


def reasoning_left_open(template_source: str, begun_answer: str) -> Reasoning | None:
    """The tags for the rest of an answer, if its beginning stops inside the reasoning."""
    for opener, closer in MARKERS:
        if closer in template_source and begun_answer.lstrip().startswith(opener) and closer not in begun_answer:
            return Reasoning(opener, closer, begun=True)
    return None
