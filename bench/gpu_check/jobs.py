"""Processes that end by a deadline, which is a time on time.monotonic()."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

State = Literal["not started", "running", "passed", "failed", "out of time"]
_POLL_SECONDS = 0.05


class Job:
    def __init__(self, name: str, command: Sequence[object], environment: dict[str, str]) -> None:
        self.name = name
        self.state: State = "not started"
        self._command = [str(word) for word in command]
        self._environment = environment
        self._process: subprocess.Popen[bytes] | None = None
        self._output = ""

    def start(self) -> None:
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (stop() closes it)
        try:
            # In a session of its own, so that its children can be ended with it.
            self._process = subprocess.Popen(
                self._command,
                bufsize=0,
                env=self._environment,
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,
            )
            self.state = "running"
        except OSError as error:
            self._log.close()
            self._output, self.state = str(error), "failed"

    def is_running(self) -> bool:
        if self._process is not None and self._process.poll() is not None:
            self.stop()
        return self._process is not None

    def output(self) -> str:
        if self._process is None:
            return self._output
        log = self._log.fileno()
        return os.pread(log, os.fstat(log).st_size, 0).decode(errors="replace")

    def send_line(self) -> None:
        """As all of its input."""
        if self._process is not None and self._process.stdin is not None:
            with contextlib.suppress(BrokenPipeError):  # is_running() will tell
                self._process.stdin.write(b"\n")
                self._process.stdin.close()

    def stop(self) -> None:
        """Ends it and its children, if they have not ended."""
        if self._process is None:
            return
        status = self._process.poll()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        # One that is stuck in a driver may never go.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0.5)
        if self._process.stdin is not None:
            self._process.stdin.close()
        self._output = self.output() + (f"\nIt ended with status {status}." if status else "")
        self.state = "out of time" if status is None else "passed" if status == 0 else "failed"
        self._process = None
        self._log.close()


def wait_until(condition: Callable[[], bool], deadline: float) -> bool:
    """False once the deadline has passed, whatever the condition."""
    while time.monotonic() < deadline:
        if condition():
            return True
        time.sleep(_POLL_SECONDS)
    return False


@contextlib.contextmanager
def stopping(jobs: Sequence[Job]) -> Iterator[None]:
    try:
        yield
    finally:
        for job in jobs:
            job.stop()


def run_all(jobs: Sequence[Job], at_once: int, deadline: float) -> bool:
    """Starts them in order. True if they all pass."""

    def count_running() -> int:
        return sum(job.is_running() for job in jobs)

    with stopping(jobs):
        for job in jobs:
            if wait_until(lambda: count_running() < at_once, deadline):
                job.start()
        wait_until(lambda: count_running() == 0, deadline)
    return all(job.state == "passed" for job in jobs)
