"""The server's application, as Ray's proxy calls it."""

from contextlib import ExitStack

from starlette.types import Receive, Scope, Send

from tokenleap.engine.text_model import TextModel
from tokenleap.ray.dispatch import Dispatcher, Generate
from tokenleap.ray.options import ClusterOptions
from tokenleap.ray.placement import Placement
from tokenleap.server.app import app_over
from tokenleap.server.metrics import Metrics
from tokenleap.server.models.holding import ChatModel, Loaded, OneModel


def placement_for(options: ClusterOptions) -> Placement:
    server, replica = options.server, options.replica
    caches = not server.isolate and (server.cache_gb != 0 or replica.persist_cache)
    return Placement(replica.fingerprint, server.parallel, by_prefix=caches)


class FrontEnd:
    """It holds all that outlives a replica: the answers in progress, the stored responses and the counters."""

    def __init__(
        self, generate: Generate, placement: Placement, described: tuple[TextModel, Loaded], options: ClusterOptions
    ) -> None:
        model, loaded = described
        server, metrics = options.server, Metrics(placement.gauges)
        dispatcher = Dispatcher(generate, placement, metrics, may_idle=not options.min_replicas)
        models = OneModel(loaded, ChatModel(model, dispatcher), server.alias)
        self._resources = ExitStack()
        self._app = self._resources.enter_context(app_over(models, metrics, server))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await receive()
            await send({"type": "lifespan.startup.complete"})
            await receive()
            self.close()
            await send({"type": "lifespan.shutdown.complete"})
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            # The routes do not know Ray's route prefix.
            path = scope["path"].removeprefix(scope.get("root_path", "").rstrip("/")) or "/"
            await self._app({**scope, "path": path, "root_path": ""}, receive, send)

    def close(self) -> None:
        self._resources.close()
