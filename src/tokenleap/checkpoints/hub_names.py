"""Reads the name of a model on the hub, in the forms that people type and paste."""

import re
from typing import NamedTuple
from urllib.parse import unquote

_HOST = re.compile(r"hf://|(https?://)?(www\.)?(huggingface|hf)\.co/", re.IGNORECASE)
_REPO, _REVISION, _PATH = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)", r"\w[\w./-]*", r"\w[\w.+ /-]*"
_SHORT = re.compile(rf"{_REPO}(@(?P<early>{_REVISION}))?(:(?P<choice>{_PATH}))?(@(?P<revision>{_REVISION}))?")
_URL = re.compile(rf"{_REPO}(/(?P<view>tree|blob|resolve)/(?P<revision>refs/pr/\d+|\w[\w.-]*))?(/(?P<choice>{_PATH}))?")
_MAX_LENGTH = 500


class HubName(NamedTuple):
    repo: str
    revision: str | None = None  # a branch, a tag or a commit
    choice: str | None = None  # among GGUF files: a quantisation, or a file's name


def without_host(text: str) -> str:
    return text[host.end() :] if (host := _HOST.match(text)) else text


def parse(text: str) -> HubName | None:
    """None if it is no such name. Without a host, `folder/file.gguf` is a local path."""
    rest = without_host(text)
    if is_url := rest != text:
        rest = unquote(re.split("[?#]", rest)[0]).rstrip("/")
    if len(rest) > _MAX_LENGTH or ".." in rest:
        return None
    match = _SHORT.fullmatch(rest) or (_URL.fullmatch(rest) if is_url else None)
    if not match or match["repo"].lower().endswith(".gguf"):
        return None
    parts = match.groupdict()
    choice = parts["choice"]
    if choice == "latest" or (choice and choice.endswith((".safetensors", ".json", ".md"))):
        choice = None
    return HubName(parts["repo"], parts["revision"] or parts.get("early"), choice)
