"""report.md, and failures.txt with the output of all that did not pass. Both are rewritten as the check goes on."""

import time
from collections.abc import Sequence
from pathlib import Path

from .jobs import Job

_MOST_LOG_CHARACTERS = 100_000


class Report:
    def __init__(self, title: str, folder: Path) -> None:
        self.folder = folder
        self._title = title
        self.has_failed = False
        self._start = time.monotonic()
        self._lines: list[str] = []
        self._logs: list[str] = []
        self._left_out: list[str] = []
        self._has_ended = False
        folder.mkdir(parents=True, exist_ok=True)
        self._write()

    def say(self, *lines: str) -> None:
        self._lines += lines
        self._write()
        print(*lines, sep="\n", flush=True)

    def table(self, head: Sequence[str], *rows: Sequence[str]) -> None:
        self.say("", *(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows)), "")

    def heading(self, title: str) -> None:
        self.say("", f"## {title}, from {time.monotonic() - self._start:.0f} s", "")

    def fail(self, line: str) -> None:
        self.has_failed = True
        self.say(f"- FAILED: {line}")

    def leave_out(self, what: str) -> None:
        """It is named beside the verdict, which does not cover it."""
        self._left_out.append(what)

    def outcome(self, title: str, jobs: Sequence[Job]) -> None:
        """One line for jobs that belong together."""
        bad = [job for job in jobs if job.state != "passed"]
        self._logs += [f"===== {job.name}: {job.state}\n{job.output()[-_MOST_LOG_CHARACTERS:]}\n" for job in bad]
        if bad:
            states = [job.state for job in bad]
            counts = (f"{states.count(state)} of {len(jobs)} {state}" for state in sorted(set(states)))
            self.fail(f"{title} ({states[0] if len(jobs) == 1 else ', '.join(counts)})")
        else:
            self.say(f"- passed: {title}")

    def end(self) -> None:
        self._has_ended = True
        if self._left_out:
            self.say("", "## Not checked", "", *(f"- {what}" for what in self._left_out))
        self.say("", f"{self._verdict()} after {time.monotonic() - self._start:.0f} s.")

    def _verdict(self) -> str:
        return "FAILED" if self.has_failed else "Passed" if self._has_ended else "Unfinished"

    def _write(self) -> None:
        (self.folder / "report.md").write_text("\n".join([f"# {self._title}: {self._verdict()}", *self._lines, ""]))
        (self.folder / "failures.txt").write_text("".join(self._logs))
