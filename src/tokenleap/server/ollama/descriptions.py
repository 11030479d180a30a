"""What /api/tags, /api/ps, /api/show and /api/version say."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime, timedelta
from typing import Any, ClassVar

from pydantic import model_validator
from starlette.responses import Response

from tokenleap.engine.sampling import Sampling
from tokenleap.server.body import json_response
from tokenleap.server.models.cards import Card
from tokenleap.server.models.holding import Loaded, Models
from tokenleap.server.ollama.fields import tagged
from tokenleap.server.ollama.writers import timestamp
from tokenleap.server.options import ServerOptions
from tokenleap.server.protocol import CatalogBody, Json

OLLAMA_VERSION = "0.32.15"  # The routes follow this release's API. Clients compare it with what they need.
_NEVER = timedelta(days=365 * 292)  # ollama too reports the longest time that Go can hold.
_ALWAYS_SHOWN = ("temperature", "top_k", "top_p")


class NamingBody(CatalogBody):
    model: str = ""

    @model_validator(mode="before")
    @classmethod
    def _with_older_name(cls, given: Any) -> Any:
        """The field was once called `name`. ollama's own client sends both, and leaves one empty."""
        if isinstance(given, dict):
            given = dict(given)
            older = given.pop("name", None)
            given["model"] = given.get("model") or older or ""
        return given


class ShowBody(NamingBody):
    harmless: ClassVar[tuple[str, ...]] = ("verbose", "system", "template", "options")

    async def respond(self, models: Models, options: ServerOptions) -> Response:
        card = await models.find(self.model)
        presets, parameters, family = card.presets, _parameters(card, options), card.family
        lines = [f"FROM {tagged(card)}", *(f"PARAMETER {name} {value}" for name, value in parameters)]
        lines += [f'SYSTEM """{presets.system}"""'] * bool(presets.system)
        optional = {"system": presets.system, "messages": [each._asdict() for each in presets.messages]}
        return json_response(
            {
                "modelfile": "".join(f"{line}\n" for line in lines),
                "parameters": "\n".join(f"{name:30} {value}" for name, value in parameters),
                "template": card.template or "{{ .Prompt }}",
                **{name: value for name, value in optional.items() if value},
                "details": _details(card),
                "model_info": {
                    "general.architecture": family,
                    "general.basename": card.name.partition(":")[0].rpartition("/")[2],
                    "general.parameter_count": card.num_parameters,
                    f"{family}.context_length": card.context,
                    f"{family}.embedding_length": card.width,
                },
                "capabilities": card.capabilities,
                "modified_at": _modified(card),
            }
        )


def tags(cards: Sequence[Card]) -> Json:
    newest_first = sorted(cards, key=lambda card: -card.modified)
    listed = (_named(each) | {"modified_at": _modified(each), "size": each.size} for each in newest_first)
    return {"models": [*listed]}


def processes(loaded: Sequence[Loaded]) -> Json:
    def described(each: Loaded) -> Json:
        left = timedelta(seconds=min(each.seconds_left, _NEVER.total_seconds()))
        return _named(each.card) | {
            "size": each.num_bytes,
            "size_vram": 0 if each.device.endswith("cpu") else each.num_bytes,
            "expires_at": timestamp(datetime.now(UTC) + left),
            "context_length": each.card.context,
        }

    return {"models": [*map(described, loaded)]}


def _named(card: Card) -> Json:
    name = tagged(card)
    return {
        "name": name,
        "model": name,
        "digest": card.digest,
        "details": _details(card),
        "capabilities": card.capabilities,
    }


def _details(card: Card) -> Json:
    count = card.num_parameters
    size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M" if count >= 1e6 else f"{count / 1e3:.0f}K"
    return {
        "parent_model": "",
        "format": card.format,
        "family": card.family,
        "families": [card.family],
        "parameter_size": size,
        "quantization_level": card.quantization,
        "context_length": card.context,
        "embedding_length": card.width,
    }


def _modified(card: Card) -> str:
    return timestamp(datetime.fromtimestamp(card.modified, UTC))


def _parameters(card: Card, options: ServerOptions) -> list[tuple[str, str]]:
    """What a request gets where it has no option of its own, as a Modelfile would write it."""
    values: list[tuple[str, object]] = [("num_ctx", card.context)]
    if card.kind == "chat":
        sampling, usual = asdict(replace(card.sampling, **options.sampling)), asdict(Sampling())
        values += [(name, value) for name, value in sampling.items() if name in _ALWAYS_SHOWN or value != usual[name]]
        values += [("num_predict", card.presets.max_tokens)] * bool(card.presets.max_tokens)
        values += [("stop", stop) for stop in card.presets.stops]
    return [(name, json.dumps(value, ensure_ascii=False)) for name, value in values]
