"""Runs the jobs beside their peers, checks the likelihoods and updates docs/benchmarks.md.

    python benchmarks/run.py [JOB ...] [--scale 1] [--seed 1] [--peers lme4,mixedlm] [--write]

R peers need Rscript on the path. A peer that is not installed is reported and skipped.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from chart import draw
from jobs import JOBS, make

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "benchmarks.md"
R_PEERS = ("lme4", "mmrm", "nlme")
HEAD = [
    "| Job | Rows | Ours, s | Factorisations | Ours, MB "
    "| Peer | Its s | Its MB | Ratio | Our lead in log-likelihood |",
    "|---|--:|--:|--:|--:|---|--:|--:|--:|--:|",
]


def measure(package, folder, workload, timeout):
    if package in R_PEERS:
        script = ["Rscript", HERE / "contestant.R"]
    else:
        script = [sys.executable, HERE / "contestant.py"]
    command = [*script, package, folder, workload.formula, workload.residual or ""]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=True)
    except subprocess.TimeoutExpired:
        return {"seconds": timeout, "bound": True}
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"{package} did not run: {getattr(error, 'stderr', error)}"[-600:], file=sys.stderr)
        return None
    return json.loads(done.stdout.splitlines()[-1])


def compare(name, options):
    """The table's rows for one job, and whether our likelihood was as good as every peer's."""
    workload = make(name, options.scale, options.seed)
    with tempfile.TemporaryDirectory() as folder:
        workload.data.to_csv(Path(folder) / "data.csv", index=False)
        if workload.pedigree is not None:
            workload.pedigree.to_csv(Path(folder) / "pedigree.csv", index=False)
        ours = measure("sparsemme", folder, workload, None)
        wanted = [
            p for p in JOBS[name].peers if options.peers is None or p in options.peers.split(",")
        ]
        peers = {peer: measure(peer, folder, workload, options.timeout) for peer in wanted}
    own = [name, f"{len(workload.data):,}", f"{ours['seconds']:.3g}"]
    own += [str(ours["factorisations"]), f"{ours['megabytes']:.0f}"]
    start = f"| {' | '.join(own)} |"
    rows, as_good = [], True
    for peer, theirs in peers.items():
        if theirs is not None:
            over = "over " if theirs.get("bound") else ""
            lead = (theirs["deviance"] - ours["deviance"]) / 2 if "deviance" in theirs else None
            as_good &= lead is None or lead > -1e-6
            cells = [
                peer,
                f"{over}{theirs['seconds']:.3g}",
                "" if over else f"{theirs['megabytes']:.0f}",
                f"{over}{theirs['seconds'] / ours['seconds']:.1f}",
                "" if lead is None else f"{lead:.1e}",
            ]
            rows.append(f"{start} {' | '.join(cells)} |")
    return rows or [start + " | | | | |"], as_good


def write(name, new):
    """Replace one job's rows."""
    text = PAGE.read_text()
    table = re.search(rf"{re.escape(HEAD[0])}\n(\|.*\n)*", text)
    old = table[0].splitlines()
    rows = []
    for job in JOBS:
        rows += new if job == name else [row for row in old if row.startswith(f"| {job} |")]
    PAGE.write_text(text.replace(table[0], "\n".join([*HEAD, *rows, ""])))
    draw(rows, PAGE.with_name("speed.svg"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--peers", help="only these, separated by commas")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for a peer")
    parser.add_argument("--write", action="store_true", help="update docs/benchmarks.md")
    options = parser.parse_args()
    print("\n".join(HEAD))
    behind = []
    for name in options.jobs or JOBS:
        rows, as_good = compare(name, options)
        print("\n".join(rows), flush=True)
        if not as_good:
            behind.append(name)
        elif options.write:
            write(name, rows)
    if behind:
        sys.exit(f"a peer reached a higher likelihood on {behind}, so those times do not count")


if __name__ == "__main__":
    main()
