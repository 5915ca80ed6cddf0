"""gradsan is a sanitizer for autograd code: it names the line behind wrong gradients.

with gradsan.watch() as report:      # any code
    loss_fn(model(x), y).backward()

gradsan.assert_gradients(fn, inputs)  # one function or module
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradsan._check import GradientError, assert_gradients, check
    from gradsan._findings import Coverage, Finding, Parameter, Related, Unchecked
    from gradsan._graph import Graph
    from gradsan._program import GradsanError
    from gradsan._report import Report
    from gradsan._watch import watch

__all__ = [
    "Coverage",
    "Finding",
    "GradientError",
    "GradsanError",
    "Graph",
    "Parameter",
    "Related",
    "Report",
    "Unchecked",
    "assert_gradients",
    "check",
    "watch",
]

# pytest imports this package in every run, so it loads nothing until a name is used.
_MODULES = ("_program", "_findings", "_graph", "_report", "_watch", "_check")

if not TYPE_CHECKING:

    def __getattr__(name):
        if name == "__version__":
            return import_module("gradsan._program").version()
        if name not in __all__:
            raise AttributeError(f"module 'gradsan' has no attribute {name!r}")
        modules = (import_module(f"gradsan.{module}") for module in _MODULES)
        return next(getattr(module, name) for module in modules if hasattr(module, name))

else:
    __version__: str


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
