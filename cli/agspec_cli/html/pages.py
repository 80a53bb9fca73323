"""Builds the reports' HTML pages. A page is self-contained and has no scripts."""

import datetime
import importlib.metadata
from collections.abc import Sequence
from html import escape

# The classes from `.session` on colour drafted text by where it was copied from.
_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>TITLE</title><style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 760px; margin: 2em auto;
       padding: 0 1em }
h2 { margin: 1.8em 0 .2em } p { margin: .3em 0 .8em } svg { width: 100%; font-size: 13px; fill: #1c2430 }
.note { color: #5a6675; font-size: 13px } .legend span { margin-right: 1.2em; display: inline-block }
pre { white-space: pre-wrap; overflow-wrap: anywhere; border: 1px solid #e1e5e9; padding: 1em; font-size: 13px }
.session { background: #cfe6f7 } .workspace { background: #c9efd9 } .global { background: #fde3b8 }
table { border-collapse: collapse } th, td { padding: .2em 1.2em .2em 0; text-align: left }
.shared { background: #f7d6e6 } .drafted { background: #e3dcf5 }
</style></head><body>"""


def page(title: str, lead: str, parts: Sequence[str]) -> str:
    """Returns a whole page. `title` and `lead` are escaped here, while `parts` must already be HTML."""
    head = _HEAD.replace("TITLE", escape(title))
    made = f"{datetime.date.today().isoformat()}, AgSpec {importlib.metadata.version('agspec')}"
    top = f"<h1>{escape(title)}</h1>", f"<p><b>{escape(lead)}</b></p>", f'<p class="note">{escape(made)}</p>'
    return "\n".join([head, *top, *parts, "</body></html>"])


def table(rows: Sequence[Sequence[str]]) -> str:
    """Returns an HTML table, with the first row as its headings."""
    lines = []
    for number, row in enumerate(rows):
        tag = "td" if number else "th"
        lines.append("<tr>" + "".join(f"<{tag}>{escape(cell)}" for cell in row))
    return f"<table>{''.join(lines)}</table>"
