"""`tokenleap run`: answers a prompt, or chats."""

import sys
from collections.abc import Callable
from contextlib import suppress
from itertools import chain, pairwise
from json import loads
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tokenleap.checks import check_int
from tokenleap.cli.flags import (
    EngineFlags,
    JsonFlag,
    ModelArgument,
    PersistCacheFlag,
    SamplingFlags,
    ThinkFlag,
    file_text,
    with_groups,
)
from tokenleap.cli.terminal import print_json, printable
from tokenleap.errors import OptionError, PromptError
from tokenleap.reporting import progress

if TYPE_CHECKING:
    from tokenleap.engine.generation import Generation
    from tokenleap.engine.prompts import Prompt
    from tokenleap.engine.results import Stats

_PATIENCE_SECONDS = 1.0
_COLOURS = (32, 36, 35, 33, 34)  # ANSI codes, given to a request's drafters in order


@with_groups
def run(
    model: ModelArgument,
    prompt: Annotated[
        str | None, Argument(metavar="[PROMPT]", help="Default: standard input if it is piped, else a chat.")
    ] = None,
    *,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it is, without the chat template.")] = False,
    max_tokens: Annotated[int | None, Option(help="Default: up to the end of the context.")] = None,
    stop: Annotated[list[str] | None, Option(help="End before this text. May be repeated.")] = None,
    think: ThinkFlag = None,
    schema: Annotated[
        str | None, Option(help="Answer in JSON that fits this JSON Schema: a file, or the schema itself.")
    ] = None,
    prediction: Annotated[
        Path | None, Option(help="A file to draft from, which the answer should mostly repeat.")
    ] = None,
    show_drafts: Annotated[
        bool, Option("--show-drafts", help="Colour the text by the drafter that proposed it.")
    ] = False,
    json: JsonFlag = False,
    persist_cache: PersistCacheFlag = False,
    sampling_flags: SamplingFlags,
    engine_flags: EngineFlags,
) -> None:
    """Answer a prompt, or chat."""
    if raw and system is not None:
        raise OptionError("--system needs the chat template, which --raw turns off; use one of them")
    if max_tokens is not None:
        check_int("max_tokens", max_tokens, 1)
    if prompt == "-" or (prompt is None and not sys.stdin.isatty()):
        prompt = _piped_prompt(raw)
    if prompt is not None and not (prompt if raw else prompt.strip()):
        raise PromptError("the prompt is empty")

    options: dict[str, Any] = {"max_tokens": max_tokens, "stop": stop, "think": think}
    options["schema"] = None if schema is None else _schema(schema)
    options["prediction"] = None if prediction is None else file_text("--prediction", prediction)

    engine = engine_flags.load(model, persist_cache=persist_cache)
    sampling = sampling_flags.over(engine.sampling)

    def answer(request: "Prompt") -> str:
        with engine.begin(request, sampling=sampling, **options) as generation:
            _read_prompt(generation)
            _print_answer(generation, as_json=json, coloured=show_drafts)
        return generation.text

    opening = [] if system is None else [{"role": "system", "content": system}]
    if prompt is None:
        _chat(answer, opening, raw)
    else:
        answer(prompt if raw else [*opening, {"role": "user", "content": prompt}])


def _schema(given: str) -> Any:
    text = given if given.lstrip().startswith("{") else file_text("--schema", Path(given))
    try:
        schema = loads(text)
    except (ValueError, RecursionError) as error:
        raise OptionError(f"--schema is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise OptionError(f"--schema must be a JSON Schema object, not {text.strip():.80}")
    return schema


def _piped_prompt(raw: bool) -> str:
    from tokenleap.files import decode_text

    try:
        text = decode_text(sys.stdin.buffer.read())
    except ValueError as error:
        raise PromptError(f"standard input: {error}") from None
    return text if raw else text.strip()


def _chat(answer: Callable[["Prompt"], str], opening: list[dict[str, str]], raw: bool) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401 (importing it gives `input` line editing and history)

    print("/clear starts a new chat, Ctrl-C stops an answer, Ctrl-D exits.", file=sys.stderr)
    messages = opening
    while True:
        try:
            line = input("> ").strip()
        except EOFError:
            print(file=sys.stderr)
            return
        if line == "/clear":
            messages = opening
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, {"role": "assistant", "content": answer(line if raw else asked)}]
            except KeyboardInterrupt:
                print(file=sys.stderr)
            except PromptError as error:
                print(f"error: {printable(str(error))}", file=sys.stderr)


def _read_prompt(generation: "Generation") -> None:
    """On a terminal, a bar appears once this has taken a while."""
    from tokenleap.engine.generation import read_prompt

    stats, reading = generation.stats, read_prompt(generation)
    for read in reading if sys.stderr.isatty() else ():
        if stats.prefill_seconds > _PATIENCE_SECONDS:
            with progress(f"reading {stats.prompt_tokens:,} tokens", stats.prompt_tokens) as advance:
                for before, after in pairwise(chain((0, read), reading)):
                    advance(after - before)


def _print_answer(generation: "Generation", *, as_json: bool, coloured: bool) -> None:
    drafters = list(generation.stats.by_drafter)

    def paint(text: str, drafter: str | None) -> str:
        if not coloured or drafter is None:
            return text
        return f"\x1b[{_COLOURS[drafters.index(drafter) % len(_COLOURS)]}m{text}\x1b[0m"

    for step in generation:
        if not as_json:
            print("".join(paint(printable(text), drafter) for text, drafter in step.spans), end="", flush=True)
    if as_json:
        result = {name: getattr(generation, name) for name in ("text", "tokens", "finish_reason")}
        print_json(result | {"stats": generation.stats.as_dict()})
    elif not generation.text.endswith("\n"):
        print(flush=True)
    print(_summary(generation.stats, paint), file=sys.stderr)


def _summary(stats: "Stats", paint: Callable[[str, str], str]) -> str:
    cached = f" ({stats.cached_tokens} cached)" if stats.cached_tokens else ""
    parts = [
        f"prompt {stats.prompt_tokens} tokens{cached} in {stats.prefill_seconds:.2f} s",
        f"answer {stats.generated} tokens",
    ]
    if stats.steps and stats.generated > 1:
        decoded = stats.generated - 1  # the first came with the prefill
        per_pass = (stats.accepted + stats.steps) / stats.steps
        parts[-1] += f" at {decoded / stats.decode_seconds:.1f} tokens/s, {per_pass:.2f} tokens per pass"
    parts += [f"{paint(name, name)} {s.accepted}/{s.drafted} accepted" for name, s in stats.by_drafter.items()]
    return " | ".join([*parts, f"seed {stats.seed}"])
