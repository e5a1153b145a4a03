"""Installs the system libraries that the CPU builds need into a folder, without root: python -m ... FOLDER."""

import asyncio
import os
import sys
from pathlib import Path

# The builds are linked against a newer libstdc++ than most distributions ship, and some refuse to run without tcmalloc.
_PACKAGES = ["libstdcxx", "gperftools"]
FOLDER = "libraries"


def preloads(environment: Path) -> list[Path]:
    libraries = environment / FOLDER / "lib"
    wanted = [libraries / "libstdc++.so.6", libraries / "libtcmalloc_minimal.so.4", environment / "lib" / "libiomp5.so"]
    return [library for library in wanted if library.exists()]


async def _install(folder: Path) -> None:
    import rattler

    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], _PACKAGES, virtual_packages=machine)
    await rattler.install(records, target_prefix=folder, show_progress=False)


if __name__ == "__main__":
    asyncio.run(_install(Path(sys.argv[1])))
    # rattler's threads can crash an interpreter that is shutting down.
    os._exit(0)
