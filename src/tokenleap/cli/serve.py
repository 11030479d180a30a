"""`tokenleap serve`: an OpenAI-compatible server."""

from typing import Annotated

from typer import Option

from tokenleap.cli.flags import EngineFlags, ModelArgument, PersistCacheFlag, with_groups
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
    api_key: Annotated[str | None, Option(envvar="TOKENLEAP_API_KEY", help="Require this bearer token.")] = None,
    allow_origin: Annotated[
        list[str] | None, Option(help="A web origin that may call the server, or *. May be repeated.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(help="Another name to accept in the Host header, or *. May be repeated.")
    ] = None,
    engine_flags: EngineFlags,
) -> None:
    """Serve OpenAI's API, and a chat page."""
    from tokenleap.server import launcher
    from tokenleap.server.options import ServerOptions

    options = ServerOptions(
        host, port, parallel, queue, cache_gb, isolate, api_key, allow_origin or (), allow_host or ()
    )
    if isolate and persist_cache:
        log.warning("--isolate stores nothing, so --persist-cache has no effect")
    launcher.serve(lambda: engine_flags.load(model, persist_cache=persist_cache and not isolate), options)
