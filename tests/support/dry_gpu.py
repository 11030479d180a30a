"""Runs the Triton backend's host code without running its kernels, and compiles those for a GPU that is not there."""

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
from tokenleap.backends.gpu.weights import GpuWeights
from tokenleap.backends.triton import TritonBackend
from tokenleap.backends.triton.calls import KernelCall
from tokenleap.backends.triton.device import TritonDevice


def dry_backend(capability):
    backend = TritonBackend(TritonDevice(torch.device("cpu"), hopper=capability == 90), backend_for("torch-cpu"))
    backend.replacement = lambda *network: None
    return backend


@contextmanager
def collected_launches():
    """Lists the bound launches. No weight is read and every result is zero, so an engine writes token 0."""
    launches, bind_call, bind_all = [], KernelCall.bind, TritonDevice.bind

    with (
        mock.patch.object(KernelCall, "bind", lambda *arguments: launches.append(bind_call(*arguments))),
        mock.patch.object(TritonDevice, "bind", lambda *arguments: bind_all(*arguments) and partial(int)),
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
