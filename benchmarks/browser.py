"""How soon `rolltape view` opens and answers a key, measured from outside, through a pseudo-terminal.

python -m benchmarks.browser [DIRECTORY]    (pairs in DIRECTORY are kept and reused)
"""

import os
import select
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from rolltape.analysis.compare import compare
from rolltape.traces.reader import Trace
from tests.support.pairs import write_pair
from tests.tui.terminal import Terminal

PAIRS = {
    "10k tokens": {"tokens": 10_000},
    "10M tokens": {"tokens": 10_000_000},
    "100M tokens": {"tokens": 100_000_000},
    "100M in 1M rollouts": {"tokens": 100_000_000, "mean_length": 100, "prompt_length": 32},
    "one 128k rollout, top-5": {"tokens": 131_072, "mean_length": 131_072, "top_k": 5},
}
# Keys to get there, and the keys that are timed.
KEYS = {
    "cursor": ("3", "ljnjlkN" * 3),
    "page": ("3", "\x04\x15" * 5),
    "next rollout": ("3", "][" * 4),
    "list row": ("2", "jk" * 5),
    "screen": ("1", "2345\t1" * 2),  # the tab leaves the SQL editor
}
OPENINGS = 3
QUIET_SECONDS = 0.12


class TimedTerminal(Terminal):
    def press(self, key, quiet=QUIET_SECONDS):
        """Seconds until the screen has stopped changing, or None if it did not change."""
        pressed, painted = time.perf_counter(), None
        self.send(key)
        while select.select([self.descriptor], [], [], quiet)[0]:
            os.read(self.descriptor, 1 << 16)
            painted = time.perf_counter() - pressed
        return painted

    def cpu(self):
        ticks = Path(f"/proc/{self.process.pid}/stat").read_text().rsplit(")")[-1].split()[11:13]
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def opening(paths):
    terminal = TimedTerminal("view", *paths)
    verdict = terminal.until("compared.")
    where, cpu = terminal.until("first divergence:"), terminal.cpu()
    why = terminal.until("Fix:")
    terminal.close()
    return verdict, where, cpu, why


def repaints(paths):
    terminal = TimedTerminal("view", *paths)
    terminal.until("Fix:")
    terminal.press("", quiet=1.5)
    cells = []
    for name, (before, keys) in KEYS.items():
        if name in ("next rollout", "list row") and Trace(paths[0]).rollout_count == 1:
            cells.append("–")
            continue
        terminal.press(before, quiet=0.5)
        cpu = terminal.cpu()
        times = [seconds * 1000 for key in keys if (seconds := terminal.press(key))]
        cpu = (terminal.cpu() - cpu) / len(keys) * 1000
        cells.append(f"{median(times):.0f} / {max(times):.0f} / {cpu:.0f}")
    terminal.close()
    return cells


def main(directory):
    os.environ["ROLLTAPE_COMPARISONS"] = str(directory / "comparisons")
    pairs = {}
    for number, (name, options) in enumerate(PAIRS.items()):
        folder = directory / str(number)
        if not folder.exists():
            write_pair(folder, fault="temperature", **options)
        pairs[name] = folder / "baseline", folder / "candidate"
        compare(*pairs[name])
    # Round by round, so that a busy moment does not fall on one pair.
    rounds = [{name: opening(paths) for name, paths in pairs.items()} for _ in range(OPENINGS)]
    titles = ["Pair", "Verdict (s)", "First divergence (s)", "CPU by then (s)", "Cause (s)"]
    titles += [f"Key: {name} (ms, median / worst / CPU)" for name in KEYS]
    print(f"| {' | '.join(titles)} |\n|{'---|' * len(titles)}")
    for name, paths in pairs.items():
        opened = [f"{median(times):.2f}" for times in zip(*(each[name] for each in rounds), strict=True)]
        print(f"| {' | '.join([name, *opened, *repaints(paths)])} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
