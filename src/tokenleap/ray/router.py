"""Lets `Placement` choose for Ray's router, which runs in the front end's process."""

import time
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from tokenleap.ray.placement import Placement

# Only the best replica is offered for this long, since Ray passes over one that answers a probe 0.1 s late.
_PATIENCE_SECONDS = 2.0


class PrefixRouter(RequestRouter):
    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        by_name = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        ranked = [[by_name[name]] for name in Placement.current.rank(pending_request.args[0]) if name in by_name]
        return ranked[:1] if time.time() - pending_request.created_at < _PATIENCE_SECONDS else ranked

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        Placement.current.accepted(pending_request.args[0], replica_id.unique_id)

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        placement = Placement.current
        fitting = [each for each in replicas if each.replica_metadata.get("fingerprint") == placement.fingerprint]
        placement.update({each.replica_id.unique_id: each.routing_stats for each in fitting})
        super().update_replicas(replicas)

    def on_replica_actor_died(self, replica_id: ReplicaID) -> None:
        Placement.current.exclude(replica_id.unique_id)
        super().on_replica_actor_died(replica_id)
