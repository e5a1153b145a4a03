"""The `sitecustomize` of each Python that `rolltape record` reaches. It takes recording where variables do not go.

Any Python 3 may load it, so it uses the standard library alone, and imports little until it has work.
"""

import os
import sys
from importlib.machinery import PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_OVERLAY = os.path.dirname(__file__)  # noqa: PTH120
_NODE_CHECK_SECONDS = 60


def _variables(others: "dict[str, str]") -> "dict[str, str]":
    """What a process on another machine needs, beside the `others` that it is given."""
    ours = {name: value for name, value in os.environ.items() if name.startswith("ROLLTAPE_")}
    # Ray and the shell both fill this in with the node's own.
    return {**ours, **others, "PYTHONPATH": _OVERLAY + os.pathsep + others.get("PYTHONPATH", "${PYTHONPATH}")}


def _around(owner: "Any", name: str, wrapper: "Callable[..., Any]") -> None:
    from functools import wraps

    original = getattr(owner, name)
    setattr(owner, name, wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))


def _reach_ray_workers(ray: "Any") -> None:
    """A cluster that is already up gives its workers only the variables in the job's runtime environment."""

    def connect(original: "Callable[..., Any]", *args: "Any", **kwargs: "Any") -> "Any":
        # Here Ray has merged the driver's environment with the submitted job's, which it refuses where they overlap.
        job = kwargs.get("job_config")
        if job:
            job.set_runtime_env({**job.runtime_env, "env_vars": _variables(job.runtime_env.get("env_vars") or {})})
        return original(*args, **kwargs)

    def init(original: "Callable[..., Any]", *args: "Any", **kwargs: "Any") -> "Any":
        context = original(*args, **kwargs)
        if os.environ.get("ROLLTAPE_RECORD"):
            _check_nodes(ray, os.environ["ROLLTAPE_RECORD"])
        return context

    _around(ray._private.worker, "connect", connect)
    _around(ray, "init", init)


def _check_nodes(ray: "Any", trace: str) -> None:
    """A node that cannot see the trace would write one of its own, and one without rolltape would write none."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    def lacks() -> "str | None":
        from importlib.util import find_spec

        if not os.path.isdir(trace):  # noqa: PTH112
            return f"cannot see {trace}. Record to a shared file system"
        return None if find_spec("rolltape") else "cannot import rolltape. Install it there, beside vLLM"

    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]
    task = ray.remote(num_cpus=0)(lacks)
    hosts = {
        task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote(): node
        for node in nodes
    }

    for reply in ray.wait(list(hosts), num_returns=len(hosts), timeout=_NODE_CHECK_SECONDS)[0] if hosts else ():
        try:
            problem = ray.get(reply)
        except ray.exceptions.RayError:
            continue  # the job's own tasks will say what is wrong with this node
        if problem:
            sys.exit(f"rolltape: the Ray node {hosts[reply]['NodeManagerHostname']} {problem}.")


def _reach_submitted_jobs(sdk: "Any") -> None:
    """In the job's command line, since a variable in its runtime environment would clash with the driver's own."""
    from shlex import quote

    def submit(original: "Callable[..., Any]", client: "Any", *, entrypoint: str, **kwargs: "Any") -> "Any":
        variables = {name: quote(value) for name, value in _variables({}).items()}
        variables["PYTHONPATH"] = quote(_OVERLAY) + '"${PYTHONPATH:+:$PYTHONPATH}"'
        exports = " ".join(f"{name}={value}" for name, value in variables.items())
        return original(client, entrypoint=f"export {exports}; {entrypoint}", **kwargs)

    _around(sdk.JobSubmissionClient, "submit_job", submit)


def _load_plugin_though_unlisted(plugins: "Any") -> None:
    """A job that sets VLLM_PLUGINS for itself would filter the recorder out."""

    def load(original: "Callable[..., Any]") -> None:
        original()
        try:
            from rolltape.recorder.plugin import register
        except ImportError:
            print("rolltape: this engine is NOT being recorded. Install rolltape on this machine.", file=sys.stderr)
        else:
            register()

    _around(plugins, "load_general_plugins", load)


class _AfterImport:
    """Finds no module itself: it runs a function on each of a few, once they have loaded."""

    def __init__(self, functions: "dict[str, Callable[[Any], None]]") -> None:
        self._functions = functions
        self._finding = False

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in self._functions or self._finding:
            return None
        from importlib.util import find_spec

        self._finding = True
        try:
            spec = find_spec(name)
        finally:
            self._finding = False

        def execute(original: "Callable[[Any], None]", module: "Any") -> None:
            original(module)
            try:
                self._functions[name](module)
            except AttributeError as error:
                print(f"rolltape: recording may not get past this release of {name}: {error}", file=sys.stderr)

        if spec and spec.loader:
            _around(spec.loader, "exec_module", execute)
        return spec


def _run_the_hidden_one() -> None:
    """Python loads only the first `sitecustomize` on its path."""
    from importlib.util import module_from_spec

    later = sys.path[sys.path.index(_OVERLAY) + 1 :]
    others = [entry for entry in later if not os.path.isdir(f"{entry}/rolltape-0.dist-info")]  # noqa: PTH112
    spec = PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if os.environ.get("ROLLTAPE_RECORD"):
        _HOOKS = {
            "ray": _reach_ray_workers,
            "ray.dashboard.modules.job.sdk": _reach_submitted_jobs,
            "vllm.plugins": _load_plugin_though_unlisted,
        }
        sys.meta_path.insert(0, _AfterImport(_HOOKS))
    _run_the_hidden_one()
