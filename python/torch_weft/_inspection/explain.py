"""Runs a model under the back end, and reports the plan that it got."""

import contextlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._compat import graph_breaks
from . import peak
from .page import render
from .recording import GraphBreak, Recording, best_of
from .report import Explanation
from .trial import Trial

_MOST_TIMED_CALLS = 5
_SECONDS_FOR_TIMED_CALLS = 1.0


def _record(trial: Trial) -> Recording:
    recording = Recording()
    trial.compiled(recording.watching(), keep=False)
    return recording


def explain(
    model: Callable[..., Any], inputs: tuple[Any, ...], keywords: dict[str, Any], html: "str | os.PathLike[str] | None"
) -> Explanation:
    if html is not None and not Path(html).parent.is_dir():
        raise FileNotFoundError(f"got html={os.fspath(html)!r}, expected a file in a folder that exists")
    with contextlib.closing(Trial(model, inputs, keywords)) as trial:
        known = len(graph_breaks())
        _record(trial)  # compiles and plans
        # A break with no op before it ends no graph, so it shows only while Dynamo traces.
        traced = [GraphBreak.of(ending) for ending in graph_breaks()[known:]]

        recordings = [_record(trial)]
        while (
            len(recordings) < _MOST_TIMED_CALLS and sum(each.seconds for each in recordings) < _SECONDS_FOR_TIMED_CALLS
        ):
            recordings.append(_record(trial))
    graphs, seconds = best_of(recordings)
    last = recordings[-1]
    # Dynamo meets a break in a nested call once for each frame around it.
    breaks = {item.source: item for item in (*traced, *last.graph_breaks())}
    peaks = {step.device: peak.measure(step.device) for graph in graphs for step in graph.steps if step.bytes}

    if html is None:
        descriptor, html = tempfile.mkstemp(prefix="weft-explain-", suffix=".html")
        os.close(descriptor)
    path = Path(html).absolute()
    explanation = Explanation(trial.name, graphs, tuple(breaks.values()), seconds, path, peaks, last.counted)
    path.write_text(render(explanation), encoding="utf-8")
    print(explanation)
    return explanation
