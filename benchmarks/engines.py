"""What many engines and weight updates cost each command: python -m benchmarks.engines [ENGINES UPDATES]

Every pair holds the same million tokens. Each command is a whole process.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from rolltape.traces.engine import Engine, Event
from rolltape.traces.reader import Trace
from rolltape.traces.storage.layout import EVENTS_FILE
from rolltape.traces.writer import TraceWriter
from tests.analysis.made import healthy
from tests.support import assert_same_rollouts

ROLLOUTS, TOKENS = 5000, 200
SIDES = ("baseline", "candidate")
PARTS = [
    "lm_head",
    "norm",
    *(f"{part}:0-29/30" for part in ("v_proj", "o_proj", "down_proj", "post_attention_layernorm")),
]


def digest(*of: object) -> str:
    return hashlib.sha256(repr(of).encode()).hexdigest()[:16]


def events_of_update(version: int) -> list[Event]:
    details = {"via": "update_weights", "exact": True, "changed": True, "weights_digest": digest(version)}
    details |= {"part_digests": " ".join(f"{part}={digest(part, version)}" for part in PARTS), "running": 0}
    details |= {"cache_cleared": True, "prefix_cache_kept": False, "cached_kv_outlived": False}

    time = 1.8e9 + 120.123456 * version
    return [
        Event(time, "pause", version - 1, {"mode": "keep"}),
        Event(time + 1, "resume", version - 1),
        Event(time + 2, "weights", version, details),
        Event(time + 2, "label", version, {"label": f"step-{version}"}),
    ]


def write_pair(folder: Path, engines: int, updates: int, events_a_frame: int) -> None:
    engine = Engine("vllm", model="m", dtype="bfloat16", weights_digest=digest(0))
    with TraceWriter(folder / "events", engine) as template:
        events = [event for version in range(1, updates + 1) for event in events_of_update(version)]
        for first in range(0, len(events), events_a_frame):
            template.add_events(events[first : first + events_a_frame])

    for side, rollouts in zip(SIDES, healthy(ROLLOUTS, TOKENS), strict=True):
        for number, rollout in enumerate(rollouts):
            rollout.set_version(number * updates // ROLLOUTS)
        for number in range(engines):
            with TraceWriter(folder / side, engine) as writer:
                shutil.copy(template.path / EVENTS_FILE, writer.path)
                for rollout in rollouts[number::engines]:
                    writer.add(rollout)


def check_same(one: Path, other: Path) -> None:
    before, after = Trace(one), Trace(other)
    assert_same_rollouts(after.rollouts(), before.rollouts())
    for ours, theirs in zip(before.sources, after.sources, strict=True):
        assert ours.engine == theirs.engine
        assert ours.event_table.equals(theirs.event_table)


def apart(function: Callable[..., None], *arguments: object) -> None:
    """In a process of its own: a child's peak memory starts from its parent's."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pool.submit(function, *arguments).result()


def cost(folder: Path, *arguments: str) -> str:
    command = [sys.executable, "-m", "rolltape", *arguments]
    environment = os.environ | {"ROLLTAPE_COMPARISONS": str(folder / "comparisons")}
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"rolltape {' '.join(arguments)} failed")
    return f"{usage.ru_utime + usage.ru_stime:.2f} ({usage.ru_maxrss / 1024:,.0f})"


def measure(folder: Path, round_trip: bool) -> list[str]:
    cells = [cost(folder, "info", "baseline"), cost(folder, "diff", *SIDES), cost(folder, "diff", *SIDES)]
    if not round_trip:
        return cells

    for file in ("export.jsonl", "export.parquet"):
        cells.append(cost(folder, "export", "baseline", "-o", file))
        cells.append(cost(folder, "import", file, "-o", "imported", "--force"))
        apart(check_same, folder / "baseline", folder / "imported")
    return cells


def main(engines: int = 96, updates: int = 5000) -> None:
    many = f"{engines} engines, {updates:,} updates"
    # A recorder stores an update's four events as they come, and `import` stores hundreds together.
    pairs = {
        "1 engine, 10 updates": (1, 10, 4),
        f"{many}, as recorded": (engines, updates, 4),
        f"{many}, as imported": (engines, updates, 600),
    }
    titles = ["info", "First diff", "Repeated diff", "Export JSONL", "Import it", "Export Parquet", "Import it"]
    print(f"| CPU seconds (peak MiB) | {' | '.join(titles)} |\n|---|{'--:|' * len(titles)}")
    for name, shape in pairs.items():
        with tempfile.TemporaryDirectory() as folder:
            apart(write_pair, Path(folder), *shape)
            cells = measure(Path(folder), round_trip=not name.endswith("imported"))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
