"""`tokenleap serve`: a server for OpenAI's and Anthropic's APIs."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tokenleap.cli.flags import (
    ChatTemplateFlag,
    EngineFlags,
    ModelArgument,
    PersistCacheFlag,
    SamplingFlags,
    template_text,
    with_groups,
)
from tokenleap.reporting import log

if TYPE_CHECKING:
    from tokenleap.server.options import ServerOptions


@dataclass(frozen=True)
class ServerFlags:
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, Option(help="0 takes any free port.")] = 8000
    parallel: Annotated[int, Option(help="Maximum requests that share a pass.")] = 8
    queue: Annotated[int, Option(help="Maximum waiting requests; further ones get 429.")] = 64
    cache_gb: Annotated[
        float | None, Option(help="Memory for caches, running and idle. Default: a quarter of the device's.")
    ] = None
    persist_cache: PersistCacheFlag = False
    single_user: Annotated[
        bool,
        Option("--single-user", help="All clients are you: reuse prefixes to the token, and keep lookup's history."),
    ] = False
    isolate: Annotated[bool, Option("--isolate", help="Share nothing between requests: keep no prefix cache.")] = False
    api_key: Annotated[
        list[str] | None,
        Option(envvar="TOKENLEAP_API_KEY", help="Require this key. May be repeated: keys share no cached text."),
    ] = None
    no_api_key: Annotated[
        bool, Option("--no-api-key", help="Let anyone who can reach --host use the model, with no key.")
    ] = False
    allow_origin: Annotated[
        list[str] | None, Option(help="A web origin that may call the server, or *. May be repeated.")
    ] = None
    allow_host: Annotated[
        list[str] | None, Option(help="Another name to accept in the Host header, or *. May be repeated.")
    ] = None
    strict: Annotated[
        bool, Option("--strict", help="Refuse unknown fields, and schemas that cannot be enforced in full.")
    ] = False
    alias: Annotated[str | None, Option(help="The model's name in responses and in /v1/models.")] = None
    chat_template: ChatTemplateFlag = None

    def options(self, sampling: SamplingFlags) -> "ServerOptions":
        from tokenleap.server.options import ServerOptions

        return ServerOptions(
            self.host,
            self.port,
            self.parallel,
            self.queue,
            self.cache_gb,
            self.isolate,
            self.single_user,
            self.api_key or (),
            self.no_api_key,
            self.allow_origin or (),
            self.allow_host or (),
            self.strict,
            self.alias,
            sampling.given(),
        )

    def persists(self) -> bool:
        if self.isolate and self.persist_cache:
            log.warning("--isolate stores nothing, so --persist-cache has no effect")
        return self.persist_cache and not self.isolate


@with_groups
def serve(
    model: ModelArgument, *, server_flags: ServerFlags, sampling_flags: SamplingFlags, engine_flags: EngineFlags
) -> None:
    """Serve OpenAI's and Anthropic's APIs, and a chat page. The sampling flags are defaults for requests."""
    from tokenleap.server import launcher

    options, persist = server_flags.options(sampling_flags), server_flags.persists()
    template = template_text(server_flags.chat_template)
    launcher.serve(lambda: engine_flags.core(model, persist_cache=persist, template=template), options)
