"""The one error family. A message names the cause and the remedy; the CLI prints it and exits with 2."""


class RolltapeError(Exception):
    """Something that the user can put right."""


class DamagedTraceError(RolltapeError):
    """A file of a trace fails its checksum, is cut short or is missing."""

    def __init__(self, file: object, problem: str) -> None:
        super().__init__(file, problem)
        self.file = str(file)
        self.problem = problem

    def __str__(self) -> str:
        return f"the trace is damaged: {self.file} {self.problem}. Pass --salvage to read the rest."
