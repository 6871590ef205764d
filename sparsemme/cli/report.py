"""One self-contained HTML page of a fit's estimates, convergence and plots."""

from __future__ import annotations

import base64
import html
import io
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pandas as pd

from sparsemme.errors import InputError, MissingExtraError, optional
from sparsemme.results.fit import Fit
from sparsemme.results.sections import Section, by_rows, numbers

MOST_TERMS = 4
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2530;
  max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; overflow-wrap: anywhere }
h4 { font-size: 1.1rem; margin: 1.6rem 0 .4rem; border-bottom: 1px solid #d5dbe1 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums;
  display: block; overflow-x: auto; margin-bottom: .4rem }
th, td { padding: .15rem .7rem; white-space: pre } tr:nth-child(even) { background: #f2f5f8 }
div { overflow-wrap: anywhere; white-space: pre-wrap }
 img { width: 30rem; max-width: 100% }
"""


def report(fit: Fit, reliability: bool) -> str:
    convergence = _section("Convergence", fit.history)
    sections = [*fit.summary().sections, *_genetics(fit, reliability), convergence]
    try:
        figures = "".join(_figures(fit, reliability))
    except MissingExtraError as error:
        figures = f"<div>No plots: {html.escape(str(error))}</div>"
    title = html.escape("; ".join(fit.estimates.formula))
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{title}</title><style>{STYLE}</style><h1>sparsemme report</h1>"
        f"{''.join(section.html() for section in sections)}<h4>Plots</h4>{figures}</html>\n"
    )


def _section(title: str, table: pd.DataFrame) -> Section:
    def texts(name: Any, column: pd.Series) -> list[str]:
        if column.dtype.kind != "f":
            return list(map(str, column))
        return numbers(column, 9 if name == "loglik" else 3)

    flat = table.reset_index().dropna(axis=1, how="all")
    columns = [[str(name), *texts(name, column)] for name, column in flat.items()]
    return Section(title, by_rows(columns), table.index.nlevels)


def _genetics(fit: Fit, reliability: bool) -> Iterator[Section]:
    for name in fit.estimates.related:
        with suppress(InputError):  # a random regression has one for each value of its covariate
            found = fit.heritability(name)
            table = found.to_frame(name).T.rename_axis("term") if found.ndim == 1 else found
            yield _section(f"Heritability: {name}", table)
        values = fit.breeding_values(name, reliability=reliability)
        first = values.iloc[:: len(fit.layout.terms[name].coefficients)]
        yield _section(f"Highest breeding values: {name}", first.nlargest(10, "ebv"))


def _plots(fit: Fit, reliability: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "residuals", {}
    yield "qq", {}
    if reliability and fit.posterior.exact:
        for name in list(fit.layout.terms)[:MOST_TERMS]:
            yield "caterpillar", {"term": name}
    for name, relationship in fit.posterior.model.related.items():
        if relationship.pedigree:
            yield "trend", {"term": name}
    if len(fit.history) > 1:
        yield "convergence", {}


def _figures(fit: Fit, reliability: bool) -> Iterator[str]:
    figure = optional("matplotlib.figure", "plot").Figure
    for kind, options in _plots(fit, reliability):
        axes = figure(figsize=(6, 4.2), layout="constrained").subplots()
        image = io.BytesIO()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # of glyphs that the font lacks
            fit.plot(kind, axes, **options).savefig(image, format="png", dpi=130)
        data = base64.b64encode(image.getvalue()).decode()
        yield f'<img alt="{html.escape(axes.get_title())}" src="data:image/png;base64,{data}">'
