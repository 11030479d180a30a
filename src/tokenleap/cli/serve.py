"""`tokenleap serve`: a server for OpenAI's and Anthropic's APIs."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tokenleap.cli.flags import EngineFlags, ModelArgument, PersistCacheFlag, SamplingFlags, file_text, with_groups
from tokenleap.errors import OptionError
from tokenleap.reporting import log


@with_groups
def serve(
    model: ModelArgument,
    *,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes any free port.")] = 8000,
    parallel: Annotated[int, Option(help="Maximum requests that share a pass.")] = 8,
    queue: Annotated[int, Option(help="Maximum waiting requests; further ones get 429.")] = 64,
    cache_gb: Annotated[
        float | None, Option(help="Memory for caches, running and idle. Default: a quarter of the device's.")
    ] = None,
    persist_cache: PersistCacheFlag = False,
    isolate: Annotated[
        bool, Option("--isolate", help="Keep no prefix cache or lookup history: timing can reveal others' text.")
    ] = False,
    api_key: Annotated[str | None, Option(envvar="TOKENLEAP_API_KEY", help="Require this key.")] = None,
    allow_origin: Annotated[
        list[str] | None, Option(help="A web origin that may call the server, or *. May be repeated.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(help="Another name to accept in the Host header, or *. May be repeated.")
    ] = None,
    strict: Annotated[
        bool, Option("--strict", help="Refuse unknown fields, and schemas that cannot be enforced in full.")
    ] = False,
    alias: Annotated[str | None, Option(help="The model's name in responses and in /v1/models.")] = None,
    chat_template: Annotated[Path | None, Option(help="A Jinja file to use in place of the model's template.")] = None,
    sampling_flags: SamplingFlags,
    engine_flags: EngineFlags,
) -> None:
    """Serve OpenAI's and Anthropic's APIs, and a chat page. The sampling flags are defaults for requests."""
    from tokenleap.server import launcher
    from tokenleap.server.options import ServerOptions

    origins, hosts, sampling = allow_origin or (), allow_host or (), sampling_flags.given()
    options = ServerOptions(
        host, port, parallel, queue, cache_gb, isolate, api_key, origins, hosts, strict, alias, sampling
    )
    template = "" if chat_template is None else file_text("--chat-template", chat_template)
    if chat_template and not template.strip():
        raise OptionError(f"--chat-template {chat_template} is empty")
    if isolate and persist_cache:
        log.warning("--isolate stores nothing, so --persist-cache has no effect")
    launcher.serve(
        lambda: engine_flags.load(model, persist_cache=persist_cache and not isolate, template=template), options
    )
