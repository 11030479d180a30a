"""Where networks are computed. `interface` says what a backend provides."""

from tokenleap.backends.interface import Backend
from tokenleap.checks import check_choice


def backend_for(device: str) -> Backend:
    check_choice("device", device, ("cpu",))
    from tokenleap.backends.cpu import CpuBackend

    return CpuBackend()
