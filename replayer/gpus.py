"""This machine's NVIDIA GPUs, and which CUDA builds can run on them. Imports neither torch nor CUDA."""

import os
import re
import subprocess
from dataclasses import dataclass

from packaging.version import Version

# From NVIDIA's release notes: CUDA 12.8 brought Blackwell, and CUDA 13 dropped everything before Turing.
_BLACKWELL, _FIRST_CUDA_FOR_BLACKWELL = Version("10.0"), Version("12.8")
_TURING, _FIRST_CUDA_FROM_TURING_ON = Version("7.5"), Version("13.0")


@dataclass(frozen=True)
class Gpus:
    names: dict[str, Version]  # each kind of GPU, with its compute capability
    driver_cuda: Version | None  # the newest CUDA that the driver supports, if it says

    def __str__(self) -> str:
        return " and ".join(self.names)

    def obstacle(self, cuda: Version) -> str | None:
        """Why a build for this CUDA runs on none of them. A driver runs every minor release of its CUDA."""
        built = f"is built for CUDA {cuda.major}.{cuda.minor}"
        if self.driver_cuda and self.driver_cuda.major < cuda.major:
            return f"{built}, and this machine's NVIDIA driver supports only CUDA {self.driver_cuda}"
        if min(self.names.values()) >= _BLACKWELL and cuda < _FIRST_CUDA_FOR_BLACKWELL:
            return f"{built}, and the {self} needs CUDA {_FIRST_CUDA_FOR_BLACKWELL} or later"
        if max(self.names.values()) < _TURING and cuda >= _FIRST_CUDA_FROM_TURING_ON:
            return f"{built}, which no longer supports the {self}"
        return None


def find_gpus() -> Gpus | None:
    """None where there are none, or CUDA_VISIBLE_DEVICES hides them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    listed = _nvidia_smi("--query-gpu=name,compute_cap", "--format=csv,noheader")
    names = {name: Version(capability) for name, capability in re.findall(r"^(.+), (\d+\.\d+)$", listed, re.M)}
    if not names:
        return None
    driver = re.search(r"CUDA[\w ]* Version\s*: (\d+\.\d+)", _nvidia_smi())
    return Gpus(names, Version(driver[1]) if driver else None)


def _nvidia_smi(*options: str) -> str:
    try:
        return subprocess.run(["nvidia-smi", *options], capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
