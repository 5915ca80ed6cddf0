"""Showing a report where the user is: in a notebook's cell, or on standard error."""

import html
import os
import re
import sys

_STYLE = re.compile(r"\x1b\[([0-9;]*)m")
# Mid-tones, readable on light and dark themes.
_CSS = {
    "1": "font-weight:bold",
    "2": "opacity:.7",
    "31": "color:#e5484d",
    "32": "color:#30a46c",
    "33": "color:#c98a00",
    "34": "color:#3e8ae6",
    "35": "color:#b15fd1",
    "36": "color:#12a0b0",
}


def plain(colored: str) -> str:
    return _STYLE.sub("", colored)


def as_html(colored: str) -> str:
    first, *rest = _STYLE.split(colored)
    parts = [html.escape(first)]
    for codes, text in zip(rest[::2], rest[1::2]):
        style = ";".join(_CSS[code] for code in codes.split(";") if code in _CSS)
        parts.append(f'<span style="{style}">{html.escape(text)}</span>' if style else html.escape(text))
    # The classes keep Jupyter and Sphinx from typesetting what lies between two dollar signs.
    return f'<pre class="tex2jax_ignore mathjax_ignore" style="line-height:1.3">{"".join(parts)}</pre>'


def show(report: object, colored: str) -> None:
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        from IPython.display import display

        display(report)
    elif sys.stderr is not None:
        use_color = (
            sys.stderr.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        )
        print(colored if use_color else plain(colored), file=sys.stderr)
