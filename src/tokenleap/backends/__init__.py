"""Where networks are computed. `interface` says what a backend provides."""

import re
from importlib.util import find_spec

from tokenleap.backends.interface import Backend
from tokenleap.checks import DEVICES
from tokenleap.errors import OptionError


def check_device(option: str, device: object) -> str:
    if isinstance(device, str) and re.fullmatch(r"(torch-|triton-)?cpu|mps|(torch-)?cuda(:[0-9]{1,3})?", device):
        return device
    raise OptionError(f"{option} must be {DEVICES}, not {device!r:.80}")


def backend_for(device: str) -> Backend:
    if check_device("device", device) == "cpu":
        from tokenleap.backends.cpu import CpuBackend

        return CpuBackend()
    if find_spec("torch") is None:
        raise OptionError(
            f'the device {device} needs PyTorch; in tokenleap\'s source folder, run: pip install ".[torch]"'
        )
    if device.startswith(("cuda", "triton")):
        from tokenleap.backends.triton import triton_backend

        return triton_backend(device)
    from tokenleap.backends.pytorch import TorchBackend

    return TorchBackend(device)
