"""`tokenleap draft-daemon`: runs a block draft's backbone for another process."""

from typing import Annotated

from typer import Argument, BadParameter, Exit, Option

from tokenleap.checks import DEVICES


def draft_daemon(
    draft: Annotated[str, Argument(metavar="DRAFT", help="A DFlash or DSpark draft: a repo, a folder or a file.")],
    *,
    stream_fd: Annotated[int, Option(min=0, help="The inherited descriptor that replies are written to.")],
    ring_cap: Annotated[int, Option(min=1, help="How many positions of features the ring holds.")] = 4096,
    payload_fd: Annotated[int | None, Option(help="The descriptor that the _pipe commands read.")] = None,
    shared_payload_fd: Annotated[int | None, Option(help="The memory that the _shared commands read.")] = None,
    shared_payload_bytes: Annotated[int | None, Option(help="Its size, without the 16-byte header.")] = None,
    draft_gpu: Annotated[int | None, Option(help="The CUDA GPU to use, unless --device is given.")] = None,
    device: Annotated[str | None, Option(help=f"{DEVICES}. Default: cpu.")] = None,
    quant: Annotated[str, Option(help="For unquantised weights: q8_0, q4_0 or none.")] = "q8_0",
    threads: Annotated[
        int | None, Option(min=1, max=1024, help="Default: the physical cores that this process may use.")
    ] = None,
    backend_ipc_mode: Annotated[str, Option(help="Passed by lucebox; must be dflash-draft.")] = "dflash-draft",
) -> None:
    """Run a block draft for another process, which sends commands to standard input."""
    from tokenleap.daemon.process import DaemonOptions, run_daemon

    if backend_ipc_mode != "dflash-draft":
        raise BadParameter("the only mode is dflash-draft", param_hint="--backend-ipc-mode")
    channels = stream_fd, payload_fd, shared_payload_fd, shared_payload_bytes
    raise Exit(run_daemon(DaemonOptions(draft, ring_cap, *channels, draft_gpu, device, quant, threads)))
