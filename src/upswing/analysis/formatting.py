"""Numbers and names as a page or a spreadsheet shows them."""

import base64
import csv
import functools
import html
import io
import math
from typing import TYPE_CHECKING

from upswing.core.types import Table

if TYPE_CHECKING:
    import jinja2

    from upswing.analysis.statistics import Estimate


def number(value: float) -> str:
    if not math.isfinite(value):
        return "–"
    text = f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.{4 if abs(value) >= 10 else 3}g}"
    return text.replace("-", "−")


def percent(fraction: float) -> str:
    return f"{100 * fraction:.3g}%" if math.isfinite(fraction) else "–"


def interval(estimate: "Estimate") -> str:
    return f"{number(estimate.low)} to {number(estimate.high)}" if math.isfinite(estimate.low) else "–"


def shortened(name: str, most: int = 44) -> str:
    """A name for a figure. A long one loses its middle, because names that share a start differ at their end."""
    name = " ".join(name.split())
    return name if len(name) <= most else f"{name[: most // 2 - 1]}…{name[-most // 2 :]}"


def as_csv(rows: list[Table]) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    writer.writerows({name: csv_cell(value) for name, value in row.items()} for row in rows)
    return text.getvalue().encode()


def render(template: str, **values: object) -> bytes:
    return templates().get_template(template).render(**values).encode()


@functools.cache
def templates() -> "jinja2.Environment":
    import jinja2

    pages = jinja2.Environment(loader=jinja2.PackageLoader("upswing.analysis"), autoescape=True, trim_blocks=True)
    pages.filters |= {"number": number, "percent": percent, "interval": interval, "shortened": shortened}
    pages.filters["base64"] = lambda data: base64.b64encode(data).decode()
    return pages


def in_notebook(page: bytes) -> str:
    """A page as a notebook cell's output. The frame keeps the page's styles and the notebook's apart."""
    fit = "this.style.height = this.contentDocument.documentElement.offsetHeight + 'px'"
    return (
        f'<iframe srcdoc="{html.escape(page.decode())}" sandbox="allow-same-origin" onload="{fit}" '
        'style="width: 100%; height: 48rem; border: 0"></iframe>'
    )


def csv_cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.12g}" if math.isfinite(value) else ""
    # A spreadsheet would run such a cell as a formula.
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
