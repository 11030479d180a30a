"""Runs the GPU backend's host code without running its kernels, and compiles those for a GPU that is not there."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from tokenleap.backends import backend_for
from tokenleap.backends.gpu import GpuBackend
from tokenleap.backends.gpu.device import Device
from tokenleap.backends.gpu.launches import Launch
from tokenleap.backends.gpu.plan import Plan
from tokenleap.backends.gpu.weights import GpuWeights


def dry_backend(capability):
    backend = GpuBackend("cuda:0", Device(torch.device("cpu"), hopper=capability == 90), backend_for("torch-cpu"))
    backend.replacement = lambda *network: None
    return backend


@contextmanager
def collected_launches():
    """Lists the bound launches. No weight is read and every result is zero, so an engine writes token 0."""
    launches, bind = [], Launch.bind

    def collect(launch, arena):
        launches.append(bind(launch, arena))
        return partial(int)

    with (
        mock.patch.object(Launch, "bind", collect),
        mock.patch.object(Plan, "launch", lambda plan: None),
        mock.patch.object(GpuWeights, "finish", lambda weights, label: weights.allocate()),
    ):
        yield launches


class _AbsentGpu(NamedTuple):
    """As much of a driver as Triton needs to compile."""

    capability: int

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def compiled(launch, capability):
    """The binary that Triton would launch for these very arguments."""
    triton.runtime.driver.set_active(_AbsentGpu(capability))
    return launch(warmup=True)


def cuobjdump(kernel, option):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        tool = triton.knobs.nvidia.cuobjdump.path
        environment = {"PATH": str(Path(tool).parent)}  # for nvdisasm
        return subprocess.run([tool, option, path], env=environment, capture_output=True, text=True, check=True).stdout


def resources(kernel):
    """Registers and bytes of stack for a thread. Spilled registers go to the stack."""
    return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", cuobjdump(kernel, "-res-usage")).groups()))
