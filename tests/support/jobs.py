"""Training jobs: one rank alone, or several, each under a torchrun of its own as on separate machines."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from support import tiny

OPTIONS = {"tokens": 8000, "quant": "none", "threads": 1, "minutes": 120}
_ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parents[1])}


def spied(model, output, options, **spying):
    """One rank's arguments for Python or torchrun."""
    return ["-m", "support.spied_training", *(json.dumps(x, default=str) for x in (spying, model, output, options))]


def alone(arguments):
    return _run([sys.executable, *arguments])


def together(ranks, address="127.0.0.1", prefixes=None):
    """Runs a node for each of `ranks`. `prefixes` are the commands that put each on its host."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", len(ranks), "--nproc-per-node", 1]
    torchrun += ["--master-addr", address, "--master-port", port]
    commands = [
        [*(prefixes[rank] if prefixes else ()), *torchrun, "--node-rank", rank, *arguments]
        for rank, arguments in enumerate(ranks)
    ]
    with ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(_run, commands))


def result_of(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def learnable_model():
    """Its layers are weak, so that the next token depends mostly on the last, and seconds are enough to learn that."""
    model = tiny.llama()
    with torch.no_grad():
        for name, values in model.named_parameters():
            values *= 0.1 if name.endswith(("o_proj.weight", "down_proj.weight")) else 1
    return model


def _run(command):
    environment = os.environ | _ENVIRONMENT
    return subprocess.run([*map(str, command)], env=environment, capture_output=True, text=True, timeout=400)
