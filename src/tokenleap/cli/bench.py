"""`tokenleap bench`: times drafted against plain decoding, and against other servers."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from tokenleap.checks import check_int
from tokenleap.cli.flags import EngineFlags, JsonFlag, ModelArgument, SamplingFlags, ThinkFlag, with_groups
from tokenleap.cli.terminal import print_json, print_table
from tokenleap.errors import OptionError

if TYPE_CHECKING:
    from tokenleap.bench.race import Summary


@with_groups
def bench(
    model: ModelArgument,
    *,
    prompts: Annotated[
        Path | None, Option(help='JSON Lines with "messages" or "prompt", and "task". Default: a built-in suite.')
    ] = None,
    limit: Annotated[int | None, Option(help="Maximum prompts per task, from the start of the file.")] = None,
    max_tokens: Annotated[int, Option(help="Maximum tokens per answer.")] = 128,
    repeat: Annotated[int, Option(help="Run each request this many times, and take the median.")] = 1,
    think: ThinkFlag = None,
    model_sampling: Annotated[
        bool, Option("--model-sampling", help="Sample with the model's published settings, as run and serve do.")
    ] = False,
    peer: Annotated[
        list[str] | None, Option(help="The URL of an OpenAI-compatible server to compare with. May be repeated.")
    ] = None,
    rows: Annotated[bool, Option("--rows", help="Instead, time one pass by its number of rows.")] = False,
    depth: Annotated[int, Option(help="With --rows: the number of tokens already in the cache.")] = 128,
    json: JsonFlag = False,
    sampling_flags: SamplingFlags,
    engine_flags: EngineFlags,
) -> None:
    """Time drafted against plain decoding. Sampling is greedy and the seed is 0, unless flags change them."""
    from tokenleap import Engine, Sampling, load_model
    from tokenleap.bench.contestants import Contestant, Local, Peer
    from tokenleap.bench.race import race, summarise
    from tokenleap.bench.rows import time_rows
    from tokenleap.bench.suite import read_suite
    from tokenleap.engine.options import Options

    check_int("max_tokens", max_tokens, 2)
    check_int("repeat", repeat, 1)
    check_int("depth", depth, 0)
    if rows and (peer or prompts):
        raise OptionError("--rows times passes, not requests; it takes neither --peer nor --prompts")
    options = engine_flags.options()
    quant, device, lora = options.pop("quant"), options.pop("device"), options.pop("lora", None)
    Options.of(options)
    suite = read_suite(prompts, limit)
    peers = [Peer(url, think=think) for url in peer or []]
    target = load_model(model, quant=quant, device=device, lora=lora)

    if rows:
        report = time_rows(target, engine_flags.threads, depth, engine_flags.kv_quant)
        return print_json(report) if json else _print_rows(report)

    engines = {"plain": Engine(target, **options | {"draft": "none"}), "drafted": Engine(target, **options)}
    defaults = engines["plain"].sampling if model_sampling else Sampling(temperature=0)
    sampling = sampling_flags.over(replace(defaults, seed=0))
    contestants: list[Contestant] = [*(Local(name, engine, think=think) for name, engine in engines.items()), *peers]
    timings = race(contestants, suite, sampling, max_tokens, repeat)
    summaries = summarise(timings)
    machine = target.backend.runtime(engine_flags.threads).describe()
    if json:
        setup = {"model": target.name, "machine": machine, "max_tokens": max_tokens, "sampling": asdict(sampling)}
        results = {"summary": list(map(asdict, summaries)), "requests": list(map(asdict, timings))}
        return print_json(setup | {"think": think} | results)
    print(f"{target.name} on {machine}; prefill, decode and request are in tokens per second")
    return _print_summaries(summaries)


def _print_summaries(summaries: list["Summary"]) -> None:
    table = [["task", "engine", "prefill", "decode", "request", "speedup", "tokens per pass", "same text"]]
    for s in summaries:
        speeds = [f"{speed:.1f}" for speed in (s.prefill_speed, s.decode_speed, s.request_speed)]
        per_pass = f"{s.tokens_per_pass:.2f}" if s.tokens_per_pass else "-"
        table.append([s.task, s.engine, *speeds, f"{s.gain:.2f}x", per_pass, f"{s.identical}/{s.requests}"])
    print_table(table, left=2)


def _print_rows(report: dict[str, Any]) -> None:
    print(f"{report['model']} on {report['machine']}, with {report['depth']} tokens in the cache")
    print(
        f"memory bandwidth: {report['bandwidth'] / 1e9:.1f} GB/s, so reading {report['bytes_read'] / 1e9:.2f} GB of "
        f"weights and cache takes {1e3 * report['read_seconds']:.1f} ms"
    )
    one = report["passes"][0]["seconds"]
    table = [["rows", "ms", "relative to one row", "ms per row", "arithmetic alone", "over the larger bound"]]
    for entry in report["passes"]:
        rows, seconds, alone = entry["rows"], entry["seconds"], entry["arithmetic_seconds"]
        bounds = [f"{1e3 * alone:.1f}", f"{seconds / max(alone, report['read_seconds']):.2f}x"] if alone else ["-", "-"]
        table.append(
            [str(rows), f"{1e3 * seconds:.1f}", f"{seconds / one:.2f}x", f"{1e3 * seconds / rows:.1f}", *bounds]
        )
    print_table(table, left=0)
