from pathlib import Path
from typing import Annotated

import typer

from rolltape.commands.common import Force, progress_bar, say, show

Folder = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="DIR", help="Where the traces go.  [default: rolltape-demo]")
]


def run(
    output: Folder = None,
    no_view: Annotated[bool, typer.Option("--no-view", help="Print the results and leave the browser shut.")] = False,
    recorded: Annotated[bool, typer.Option("--recorded", help="Use shipped traces of the same run.")] = False,
    force: Force = False,
) -> None:
    """Migrate a small job from vLLM 0.8.5 to 0.18.1, see it diverge, and fix it.

    Example: rolltape demo --recorded
    """
    from rolltape.analysis import wording
    from rolltape.analysis.compare import compare
    from rolltape.demo import job, migration
    from rolltape.diagnosis import wording as diagnosis_wording
    from rolltape.diagnosis.diagnose import diagnose
    from rolltape.traces.reader import Trace
    from rolltape.tui.launch import browse, has_terminal

    folder = output or (migration.RECORDED if recorded else Path("rolltape-demo"))
    if not recorded:
        migration.run_migration(folder, force, say, progress_bar)
    elif output:
        migration.copy_recorded(folder, force)
    baseline, candidate, fixed = (Trace(folder / name) for name in migration.TRACES)
    broken = compare(baseline, candidate)
    show(f"\n== {baseline.engine.title} against {candidate.engine.title} with its defaults\n")
    show(wording.describe(broken.summary))
    show(f"\n== Why\n\n{diagnosis_wording.describe(diagnose(broken, use_model=False))}")
    show(f"\n== {baseline.engine.title} against {fixed.engine.title} with the fix\n")
    show(wording.describe(compare(baseline, fixed).summary))
    say(f"\nBrowse it: rolltape view {baseline.location} {candidate.location}")
    if has_terminal() and not no_view:
        browse(baseline, candidate, tokenizer=job.MODEL)
