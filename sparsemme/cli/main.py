"""The commands and their options. Numerical libraries load only once a command runs."""

from __future__ import annotations

import gc
import json
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

import sparsemme
from sparsemme.errors import ConvergenceWarning, InputError, SparseMMEError

Command = TypeVar("Command", bound=Callable[..., Any])
BAD_INPUT, NOT_CONVERGED, CANNOT_RUN, INTERRUPTED = 2, 3, 4, 130


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ConvergenceWarning)
                return super().invoke(ctx)
        except (SparseMMEError, MemoryError) as error:
            click.echo(f"Error: {str(error) or 'out of memory'}", err=True)
            ctx.exit(BAD_INPUT if isinstance(error, InputError) else CANNOT_RUN)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(INTERRUPTED)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(sparsemme.__version__)
def commands() -> None:
    """Linear mixed models with very large sparse random-effects designs.

    To start, try: sparsemme example herd && sparsemme run herd/model.toml

    Exit codes: 0 done, 2 bad input, 3 not converged, 4 too large or an extra is missing.
    """


def _file_options(command: Command) -> Command:
    for option in (
        click.option("--encoding", help="Such as cp1250; UTF-8 and Western ones are recognised."),
        click.option("--sheet", help="A spreadsheet's sheet; by default the first."),
        click.option("--dates", type=click.Choice(["dmy", "mdy"]), help="The order of dates."),
        click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark."),
        click.option(
            "--missing", multiple=True, metavar="[COLUMN=]CODE", help="A code for missing values."
        ),
        click.option(
            "--columns", metavar="A,B,...", help="Column names, for a file with no header."
        ),
    ):
        command = option(command)
    return command


_json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
_out_option = click.option("--out", metavar="DIR", help="Write tables, the fit and a report here.")


def _file(path: str, options: dict[str, Any]) -> dict[str, Any]:
    """Take a table's options out of a command's, in the form that a model file has."""
    missing: dict[str, list[str]] = {}
    for given in options.pop("missing"):
        column, _, code = given.rpartition("=")
        missing.setdefault(column or "*", []).append(code)
    found = {key: options.pop(key) for key in ("decimal", "dates", "sheet", "encoding")}
    found |= {"path": path, "missing": missing}
    if columns := options.pop("columns"):
        found["columns"] = [name.strip() for name in columns.split("," if "," in columns else None)]
    return _given(found)


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value is not None}


def _pairs(option: str, values: tuple[str, ...]) -> list[tuple[str, str]]:
    pairs = []
    for value in values:
        name, equals, rest = value.partition("=")
        if not equals:
            raise InputError(
                f"write --{option} with the term's name, as in --{option} animal={value}"
            )
        pairs.append((name, rest))
    return pairs


def _variances(values: tuple[str, ...]) -> dict[str, Any]:
    try:
        pairs = _pairs("variance", values)
        return {name: json.loads(text) if "[" in text else float(text) for name, text in pairs}
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"--variance takes a term's name and a number or a matrix: {error}"
        ) from None


@commands.command()
@click.argument("formula")
@click.argument("file")
@click.option("--method", type=click.Choice(["reml", "ml", "anova"], case_sensitive=False))
@click.option("--weights", metavar="COLUMN", help="A column of precisions.")
@click.option("--residual", metavar="STRUCTURE", help="Such as 'ar1(visit | subject)'.")
@click.option("--pedigree", multiple=True, metavar="TERM=FILE", help="A term's pedigree.")
@click.option(
    "--genotypes", multiple=True, metavar="TERM=FILE", help="With a pedigree, single step."
)
@click.option(
    "--variance",
    multiple=True,
    metavar="TERM=VALUE",
    help="Hold at a number, or at [[a, b], [b, c]].",
)
@click.option("--solver", type=click.Choice(["auto", "direct", "cholmod", "iterative"]))
@click.option("--threads", type=int, help="The most threads to use.")
@click.option("--max-iterations", type=int, help="The most steps to take.")
@_file_options
@_out_option
@_json_option
def fit(file: str, as_json: bool, **options: Any) -> None:
    """Fit FORMULA, in lme4's syntax, to the table in FILE.

    \b
    sparsemme fit "y ~ herd + (1 | animal)" records.csv --pedigree animal=pedigree.csv --out results
    """
    related: dict[str, dict[str, str]] = {}
    for kind in ("pedigree", "genotypes"):
        for name, path in _pairs(kind, options.pop(kind)):
            related.setdefault(name, {})[kind] = path
    settings = {
        "data": _file(file, options),
        "related": related,
        "variances": _variances(options.pop("variance")),
        "control": _given({key: options.pop(key) for key in ("threads", "max_iterations")}),
    }
    _finish(settings | _given(options), as_json)


@commands.command()
@click.argument("model")
@_out_option
@_json_option
def run(model: str, out: str | None, as_json: bool) -> None:
    """Fit the model that the TOML file MODEL states."""
    from sparsemme.cli.model_file import read_model

    _finish(read_model(model) | _given({"out": out}), as_json)


def _finish(settings: dict[str, Any], as_json: bool) -> None:
    from sparsemme.cli import job, output

    result = job.run(settings)
    if result is not None:
        click.echo(output.as_json(result) if as_json else result)
        if not result.converged:
            click.echo("Error: the fit did not converge.", err=True)
            click.get_current_context().exit(NOT_CONVERGED)


@commands.command()
@click.argument("file")
@click.option("--animal", metavar="COLUMN")
@click.option("--sire", metavar="COLUMN")
@click.option("--dam", metavar="COLUMN")
@click.option("--mgs", metavar="COLUMN", help="Maternal grandsires, in place of dams.")
@_file_options
@_json_option
def pedigree(file: str, as_json: bool, **options: Any) -> None:
    """Check the pedigree in FILE, and report on it."""
    source = sparsemme.File(**_file(file, options))
    found = sparsemme.pedigree(source, **options)
    click.echo(found.report().to_json(indent=2) if as_json else found)


@commands.command()
@click.argument("results")
@click.argument("file")
@click.option("--population", is_flag=True, help="Leave the random effects out.")
@click.option("--se", is_flag=True, help="Add standard errors.")
@_file_options
@_json_option
def predict(
    results: str, file: str, population: bool, se: bool, as_json: bool, **options: Any
) -> None:
    """Print as CSV a prediction for each row of FILE, from a results folder or a saved fit."""
    from sparsemme.cli import output

    saved = sparsemme.load(results)
    new = sparsemme.File(**_file(file, options))
    table = output.flat(saved.predict(new, random=not population, se=se))
    if as_json:
        click.echo(table.to_json(orient="records", double_precision=15))
    else:
        click.echo(output.as_csv(table), nl=False)


@commands.command()
@click.argument("folder", default="example")
def example(folder: str) -> None:
    """Write a simulated herd and its model file into FOLDER, to start from."""
    from shlex import quote

    from sparsemme.cli.example import write_example

    write_example(Path(folder))
    click.echo(f"Now run: sparsemme run {quote(str(Path(folder) / 'model.toml'))}")


def main() -> None:
    """Runs a command, sparing the collector's passes over the libraries and their teardown."""
    gc.set_threshold(200_000)
    try:
        commands(prog_name="sparsemme")
    except SystemExit as ending:
        if "mpi4py.MPI" in sys.modules:
            raise
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(int(ending.code or 0))  # which also abandons a kernel that Ctrl-C left running
