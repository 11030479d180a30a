"""Puts a target and its drafters together as a decode loop."""

import platform
import weakref

from tokenleap.drafters.loading import start_drafters
from tokenleap.drafters.protocol import DrafterContext
from tokenleap.engine.input_processor import InputProcessor
from tokenleap.engine.loop import DecodeLoop
from tokenleap.engine.options import Options
from tokenleap.engine.scheduling.profile import profile_path
from tokenleap.engine.sequences import cache_manager
from tokenleap.engine.tree import DraftPolicy
from tokenleap.models.loading import Model, default_prefill_chunk, for_context


def assemble(target: Model, chosen: Options) -> tuple[InputProcessor, DecodeLoop]:
    context = chosen.context_for(target)
    target = for_context(target, context)
    policy = DraftPolicy(chosen.schedule, int(chosen.max_draft), target.network.vocab_size, int(chosen.tree_width))
    runtime = target.backend.runtime(chosen.threads)
    ctx = DrafterContext(
        target,
        runtime,
        context + policy.max_expanded,
        int(chosen.batch or default_prefill_chunk(target)),
        float(chosen.min_confidence),
        float(chosen.tree_temperature),
        chosen.draft_device,
        policy.max_expanded,
        cache_manager(runtime, persist=chosen.persist_cache),
    )
    drafters = start_drafters(chosen.draft, chosen.draft_quant, ctx)
    stored = None
    if drafters and chosen.schedule == "auto":
        setting = repr((ctx.runtime.describe(), platform.node(), chosen.kv_quant, chosen.draft_device))
        stored = profile_path(setting, target.identity, *(each.name + each.identity for each in drafters))
    loop = DecodeLoop(ctx, drafters, policy, kv_quant=chosen.kv_quant, profile_path=stored)
    weakref.finalize(loop, ctx.caches.budget.free_all)  # or the blocks would wait for the cycle collector
    return InputProcessor(target, context, loop.sequences.layout.needs_snapshots), loop
