"""Chooses the chat template of a model from ollama, whose files often hold none.

ollama writes a prompt with a renderer that is built into it, or else with the model's TEMPLATE, unless the file has a
Jinja template that can do more. In place of a renderer we use the file's template, or our own for the family.
"""

import re

from tokenleap.checkpoints.config import Config, read_text
from tokenleap.checkpoints.gguf_tokenizer import start_token
from tokenleap.checkpoints.go_template import bundled, to_jinja
from tokenleap.checkpoints.ollama import Modelfile
from tokenleap.errors import CheckpointError
from tokenleap.reporting import log

_QWEN3_5 = ("qwen_xml_calls", "qwen3_5", "qwen_reasoning", "qwen")
# The files of `templates` that make up each format, by the name of ollama's renderer, or else of the architecture.
FORMATS = {
    "qwen3.5": _QWEN3_5,
    "qwen3.8": ("qwen3_8", *_QWEN3_5),
    "qwen3-coder": ("qwen_xml_calls", "qwen3_coder", "qwen_plain", "qwen"),
    "qwen3-vl-instruct": ("qwen_json_calls", "qwen_plain", "qwen"),
    "qwen3-vl-thinking": ("qwen_json_calls", "qwen_reasoning", "qwen"),
    "gemma3": ("gemma3",),
    "gemma4-small": ("gemma4",),
    "gemma4-large": ("gemma4_large", "gemma4"),
    "glm-4.7": ("glm4_7",),
    "gpt-oss": ("gpt_oss_types", "gpt_oss"),
    "lfm2": ("lfm2_plain", "lfm2"),
    "lfm2-thinking": ("lfm2_reasoning", "lfm2"),
    "mistral3": ("mistral3",),
}
_BY_ARCHITECTURE = {
    **{"qwen35": "qwen3.5", "qwen35moe": "qwen3.5", "qwen3vl": "qwen3-vl-instruct", "qwen3vlmoe": "qwen3-vl-instruct"},
    **{"deepseek2": "glm-4.7", "lfm2moe": "lfm2"},
}
_NO_TEMPLATE = re.compile(r"\s*(\{\{\s*\.Prompt\s*\}\})?\s*")  # ollama shows this for a model that has no template.


def family_template(metadata: Config, renderer: str = "") -> str:
    """Our own template for the renderer, or else for the architecture. It is empty if we have none."""
    architecture = metadata.text("general.architecture", "")
    name = renderer if renderer in FORMATS else _BY_ARCHITECTURE.get(architecture, architecture)
    if name == "gemma4":  # Only the small models have embeddings for each layer.
        name = "gemma4-small" if metadata.get("gemma4.embedding_length_per_layer_input") else "gemma4-large"
    return bundled(*FORMATS.get(name, ()))


def chat_template(metadata: Config, modelfile: Modelfile, name: str) -> str:
    """The template's source, or "" if there is none. Any departure from the Modelfile's choice is logged."""
    in_file = metadata.text("tokenizer.chat_template", "")
    otherwise = in_file or family_template(metadata, modelfile.renderer)
    if modelfile.renderer not in ("", "gemma4", *FORMATS) and not in_file:
        log.warning(
            "tokenleap lacks the RENDERER of %s, %s; give a template with --chat-template", name, modelfile.renderer
        )
    if modelfile.template is None:
        return otherwise
    try:
        source = read_text(modelfile.template)
        if _NO_TEMPLATE.fullmatch(source) and (otherwise or modelfile.renderer or not source.strip()):
            return otherwise
        if modelfile.renderer:
            log.info("as in ollama, the TEMPLATE of %s is not used, because the model has a RENDERER", name)
            return otherwise
        if _can_do_more(in_file, source):
            log.info("as in ollama, %s uses its file's chat template, which can do more than its TEMPLATE", name)
            return in_file
        translation = to_jinja(source)
    except (CheckpointError, ValueError) as error:
        instead = "the model's usual template is used" if otherwise else "the model cannot chat"
        log.warning("cannot use the TEMPLATE of %s (%s), so %s; give one with --chat-template", name, error, instead)
        return otherwise
    tokenizer = metadata.under("tokenizer.ggml.")
    start = start_token(tokenizer)
    needs_start = start is not None and not source.startswith(tuple(tokenizer.texts("tokens", [])[start : start + 1]))
    return "{{ bos_token }}" * needs_start + translation


def _can_do_more(jinja: str, go: str) -> bool:
    """ollama counts a template's abilities: tools, reasoning and, for a TEMPLATE, filling in the middle."""
    jinja_has_tools, go_has_tools = "tools" in jinja or "tool_call" in jinja, ".Tools" in go
    lead = jinja_has_tools + ("</think>" in jinja) - go_has_tools - (".Thinking" in go) - (".Suffix" in go)
    jinja_writes_calls, go_writes_calls = "tool_calls" in jinja, go_has_tools and ".ToolCalls" in go
    if lead > 0:
        return jinja_writes_calls or not go_writes_calls
    return lead == 0 and go_has_tools and jinja_writes_calls and not go_writes_calls
