"""Installs one release of an engine into a new virtual environment."""

import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from importlib.metadata import Distribution, distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from rolltape.recorder.plugin import NEEDED
from rolltape.replayer.environments import cuda, installer, libraries
from rolltape.replayer.environments.spec import Package
from rolltape.traces.errors import RolltapeError

_OURS = [f"{name}>={oldest}" for name, oldest in NEEDED.items()]
# Old releases break on today's dependencies, so they get those of their own week.
_WEEK = timedelta(days=7)


def resolve(package: Package) -> Package:
    """The exact build to install."""
    if package.wheel or package.version is None:
        return package
    if found := installer.newest_build(package.name, package.version):
        return Package(package.name, found.version)
    around = (installer.newest_release(f"{package.name}{bound}") for bound in (f"<{package.version}", ""))
    others = " or ".join(dict.fromkeys(str(release.version) for release in around if release))
    remedy = f"Try another release, such as {others}." if others else "Check the package index."
    raise RolltapeError(f"there is no {package} for this machine. {remedy}")


def build(package: Package, directory: Path, lock: int, say: Callable[[str], None]) -> None:
    def install(*arguments: str) -> None:
        options = ["--python", directory, "--compile-bytecode"]
        installer.uv("pip", "install", *options, *arguments, doing=f"install {package.key}", lock=lock)

    installer.uv("venv", "--python", installer.PYTHON, directory, doing=f"create {directory}", lock=lock)
    if package.name == "transformers":
        install(str(package), cuda.torch_for_reference(), "accelerate", "peft", *_OURS)
        return

    options = cutoff(package, say)
    if not package.is_cpu_build:
        resolution = cuda.resolve_engine(package, options)
        cuda.check_engine(package, resolution.versions, say)
        options = resolution.options
    install("--no-deps", "--only-binary", ":all:", str(package))
    [site_packages] = directory.glob("lib/python*/site-packages")
    [engine] = distributions(path=[str(site_packages)])

    say(f"Installing the dependencies of {package.key}.")
    needed = [*requirements(engine, package.is_cpu_build), "setuptools", *_OURS]
    install(*installer.resolve(needed, options).options, *needed)

    if package.is_cpu_build:
        _answer_as_vllm(engine, site_packages)
        command = [sys.executable, "-P", "-m", libraries.__name__, str(directory / libraries.FOLDER)]
        installer.run(command, "install libstdc++ and tcmalloc from conda-forge", lock)


def check_built(package: Package, directory: Path, say: Callable[[str], None]) -> None:
    """A cache outlives a driver, and may be shared between machines. The reference checks its own torch."""
    if package.name == "vllm" and not package.is_cpu_build:
        # The folders' names say enough, and reading 200 packages' metadata takes a while.
        described = (folder.stem.rpartition("-") for folder in directory.glob("lib/python*/site-packages/*.dist-info"))
        cuda.check_engine(package, {canonicalize_name(name): Version(version) for name, _, version in described}, say)


def cutoff(package: Package, say: Callable[[str], None]) -> list[str]:
    """Dated by the official release: a CPU build may have been made months after it."""
    if package.version is None or package.version.is_devrelease:
        return []
    release = installer.newest_release(f"vllm=={package.version.base_version}")
    if release and not release.uploaded:
        say(f"warning: the package index gives no upload dates, so {package.key} gets today's dependencies.")
    return ["--exclude-newer", (release.uploaded + _WEEK).isoformat()] if release and release.uploaded else []


def requirements(engine: Distribution, is_cpu_build: bool) -> Iterator[str]:
    for requirement in map(Requirement, engine.requires or []):
        if requirement.marker and "extra" in str(requirement.marker):
            continue
        # A CPU build runs no Triton kernel, and its pin clashes with the one that torch's ordinary build has.
        if is_cpu_build and requirement.name == "triton":
            continue
        pins = [pin for pin in requirement.specifier if pin.operator == "==" and pin.version.endswith("+cpu")]
        if is_cpu_build and pins:
            # PyPI lacks the +cpu builds of torch; its ordinary build runs on a CPU too.
            version = Version(pins[0].version)
            requirement.specifier = SpecifierSet(f"=={version.public}")
            if requirement.name == "torch":
                # torchaudio stopped pinning its torch, and a newer one fails on import.
                yield f"torchaudio<{version.major}.{version.minor + 1}"
        yield str(requirement)


def _answer_as_vllm(engine: Distribution, site_packages: Path) -> None:
    """vLLM looks its own version up under the name vllm, to pick the platform and in its command line."""
    if engine.name != "vllm":
        version = f"{Version(engine.version).public}+cpu"
        alias = site_packages / f"vllm-{version}.dist-info"
        alias.mkdir()
        (alias / "METADATA").write_text(f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}\n")
