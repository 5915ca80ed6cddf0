"""The autograd graph of a report, as DOT or a picture."""

import functools
import html
from collections.abc import Sequence
from pathlib import Path

from gradsan._program import GradsanError, StrPath
from gradsan._trace import Trace


class Graph:
    """One backward pass with its findings marked. `Report.graph` makes it, and a notebook draws it."""

    def __init__(self, trace: Trace, options: Sequence[str]) -> None:
        self._trace, self._options = trace, options

    @functools.cached_property
    def dot(self) -> str:
        """The graph in Graphviz's language. This alone needs no Graphviz."""
        return self._trace.run("graph", *self._options)

    @functools.cached_property
    def svg(self) -> str:
        picture = self._trace.folder / f"graph-{id(self)}.svg"
        self.save(picture)
        return picture.read_text(encoding="utf-8")

    def save(self, path: StrPath) -> None:
        """Writes a `.dot`, `.svg`, `.png` or `.pdf` file."""
        self._trace.run("graph", *self._options, "--output", Path(path).absolute())

    def __repr__(self) -> str:
        return "<gradsan.Graph>"

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        try:
            return {"image/svg+xml": self.svg}
        except GradsanError as error:
            return {"text/plain": str(error), "text/html": f"<pre>{html.escape(str(error))}</pre>"}
