"""How a fit's time divides, and its dense kernels' rate beside this machine's dgemm.

python benchmarks/breakdown.py [JOB ...]
"""

import cProfile
import pstats
import sys

import numpy as np
from jobs import make
from national import evaluate, timed

DEFAULT = [
    "sleepstudy",
    "InstEval",
    "maximal",
    "cohort",
    "schools",
    "ratings",
    "trial",
    "dairy",
    "dairy-3-traits",
]
STAGES = {
    "Design": [("build.py", "build"), ("pedigrees.py", "pedigree")],
    "Analysis": [("solvers.py", "system_for")],
    "Factor": [("factor.py", "factorise")],
    "Inverse": [("factor.py", "invert")],
}


def row(name):
    workload, profile = make(name), cProfile.Profile()
    evaluate(make(name, 0.05), residual=workload.residual)
    fit = profile.runcall(evaluate, workload, residual=workload.residual)
    stats = pstats.Stats(profile)
    by_time = sorted(stats.stats.items(), key=lambda item: item[1][3])  # of namesakes, the longest
    spent = {(file.rsplit("/")[-1], function): own[3] for (file, _, function), own in by_time}
    seconds = {stage: sum(spent.get(key, 0) for key in keys) for stage, keys in STAGES.items()}
    seconds["The rest"] = stats.total_tt - sum(seconds.values())
    shares = " | ".join(f"{100 * own / stats.total_tt:.0f}" for own in seconds.values())
    with fit.posterior.workspace() as criterion:
        flops = criterion.system.factor.analysis.flops
    work = 3 * flops * fit.evaluations  # the inverse is twice the factor
    rate = work / (seconds["Factor"] + seconds["Inverse"]) / 1e9
    each = spent["criterion.py", "evaluate"] / fit.evaluations
    return f"| {name} | {shares} | {each:.2g} | {flops:.1e} | {rate:.2g} |"


def main(names):
    square = np.ones((2500, 2500))
    print(f"dgemm: {2 * 2500**3 / timed(lambda: square @ square, 3)[0] / 1e9:.0f} GFLOP/s\n")
    shares = " | ".join(f"{stage}, %" for stage in [*STAGES, "The rest"])
    print(f"| Job | {shares} | An iteration, s | Flops of the factor | GFLOP/s |")
    for name in names:
        print(row(name), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or DEFAULT)
