"""`tokenleap train`: makes a draft for a model."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from tokenleap.cli.flags import DeviceFlag, JsonFlag, ModelArgument, with_groups
from tokenleap.cli.terminal import print_json
from tokenleap.reporting import printable


@dataclass(frozen=True)
class TrainFlags:
    method: Annotated[str | None, Option(help="dspark (default), dflash or mtp.")] = None
    minutes: Annotated[float, Option(help="The time budget for the whole run.")] = 20.0
    prompts: Annotated[
        Path | None, Option(help='JSON Lines with "messages" or "prompt". Default: the model generates them.')
    ] = None
    init: Annotated[str | None, Option(help="A draft to fine-tune, instead of a new one.")] = None
    device: DeviceFlag = "cpu"
    quant: Annotated[str, Option(help="The model's quantisation: q8_0, q4_0 or none.")] = "q8_0"
    threads: Annotated[int | None, Option(help="Default: the physical cores that this process may use.")] = None
    gguf: Annotated[bool, Option("--gguf", help="Also write a GGUF file for llama.cpp.")] = False
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a draft that is in the output folder.")] = False
    keep_data: Annotated[bool, Option("--keep-data", help="Keep the data for the next run with this output.")] = False
    disk_gb: Annotated[float, Option(help="The maximum size of the training data.")] = 20.0
    tokens: Annotated[int | None, Option(help="Tokens to generate. Default: for 45 % of the time.")] = None
    steps: Annotated[int | None, Option(help="Stop after this many steps, if time remains.")] = None
    learning_rate: Annotated[
        float | None, Option(help="Default: 0.5 / hidden size, or 0.2 / hidden size with --init.")
    ] = None
    seed: Annotated[int, Option(help="Seeds the training data and the initial weights.")] = 0
    layers: Annotated[int | None, Option(help="The draft's number of layers.")] = None
    mlp_width: Annotated[int | None, Option(help="The draft's MLP width.")] = None
    block_size: Annotated[int | None, Option(help="Rows per block; for mtp, unrolled steps.")] = None
    markov_rank: Annotated[int | None, Option(help="The rank of DSpark's Markov head.")] = None
    markov_head: Annotated[str | None, Option(help="vanilla (default), gated or rnn.")] = None
    vocabulary: Annotated[int | None, Option(help="The size of the draft's vocabulary.")] = None
    compact: Annotated[bool, Option("--compact", help="Omit the LM head; only tokenleap loads that.")] = False


@with_groups
def train(
    model: ModelArgument,
    *,
    output: Annotated[Path, Option(help="The folder to put the draft in.")],
    json: JsonFlag = False,
    flags: TrainFlags,
) -> None:
    """Train a draft for a model. Repeat the command to resume after an interruption."""
    import tokenleap
    from tokenleap.training.ranks import launched_rank

    result = tokenleap.train(model, output, **asdict(flags))
    if launched_rank():  # Rank 0 reports for all.
        return None
    if json:
        return print_json(asdict(result) | {"path": str(result.path)})
    return print(
        f"{printable(str(result.path))}: {result.tokens_per_pass:.2f} tokens per pass on held-out text "
        f"({result.tokens_per_pass_before:.2f} before), {result.speedup:.2f} times the speed of plain decoding.\n"
        + printable(result.verdict)
    )
