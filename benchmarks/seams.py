"""Measures what drafting through text loses to seams, under other vocabularies and chat templates.

    python benchmarks/seams.py VOCABULARY.gguf:TEMPLATE.jinja ... [--machine '2 cores']

A scripted target with each vocabulary repeats the answers in traces.jsonl, and the real universal draft drafts for it,
without lookup. The baseline is a target with the draft's own vocabulary and template, which needs no translation.
llama.cpp's sources have such files in models/ and models/templates/.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from simulation import MACHINES, TRACES, Clock, ScriptedLoop, read_traces, scripted_target

from tokenleap.backends import backend_for
from tokenleap.checkpoints.chat_template import ChatTemplate
from tokenleap.checkpoints.checkpoint import open_checkpoint
from tokenleap.checkpoints.text import load_text
from tokenleap.checkpoints.tokenizer import Tokenizer
from tokenleap.cli.terminal import print_table
from tokenleap.drafters.model_draft import ModelDraft
from tokenleap.drafters.pairs import UNIVERSAL
from tokenleap.drafters.protocol import Draft
from tokenleap.models.loading import build_model


def characters_per_pass(draft: Draft, tokenizer: Tokenizer, template: ChatTemplate, machine: str) -> float:
    target_cost, draft_cost = MACHINES[machine]
    ctx, clock = scripted_target(tokenizer, template, tokenizer.core.get_vocab_size()), Clock()
    drafter = draft.drafter(ctx)
    run = drafter._runner.run

    def on_the_clock(inputs: list, **mask: object) -> object:
        clock.spend(draft_cost(sum(len(each.tokens) for each in inputs)))
        return run(inputs, **mask)

    drafter._runner.run = on_the_clock
    loop, characters, passes = ScriptedLoop(ctx, [drafter], clock, target_cost), 0, 0
    for trace in read_traces(TRACES):
        loop.reset()
        prompt = template.encode(trace["messages"], enable_thinking=False)
        (request,) = loop.answer([(prompt, tokenizer.encode(trace["text"]))])
        characters, passes = characters + len(trace["text"]), passes + request.stats.steps + 1
    return characters / passes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="+")
    parser.add_argument("--machine", choices=MACHINES, default="2 cores")
    args = parser.parse_args()
    draft = ModelDraft(
        build_model(open_checkpoint(UNIVERSAL.name), backend_for("cpu"), UNIVERSAL.quant), automatic=True
    )
    own = characters_per_pass(draft, draft.model.tokenizer, draft.model.template, args.machine)
    table = [("vocabulary", "characters per pass", "of the draft's own"), ("the draft's own", f"{own:.2f}", "")]
    for vocabulary, _, template in (target.partition(":") for target in args.targets):
        checkpoint = open_checkpoint(vocabulary)
        source = {"tokenizer.chat_template": Path(template).read_text("utf-8")}
        found = characters_per_pass(
            draft, *load_text(replace(checkpoint, config=checkpoint.config.overlaid(source))), args.machine
        )
        table.append((Path(vocabulary).stem, f"{found:.2f}", f"{found / own:.0%}"))
    print_table(table)


if __name__ == "__main__":
    main()
