"""Times fastdl beside its peers, or beside another checkout. The contenders take turns."""

import argparse
import sys
from pathlib import Path

from bench.harness import baseline, peers, report, results
from bench.workloads import matching


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument(
        "pattern", nargs="?", default="", help="a regular expression for rows (default: all rows)"
    )
    parser.add_argument("--list", action="store_true", help="print the rows, and time nothing")
    parser.add_argument(
        "--baseline", type=Path, metavar="PATH", help="a built checkout to time in place of peers"
    )
    parser.add_argument(
        "--library",
        action="append",
        choices=results.LIBRARIES[1:],
        help="time only this library beside fastdl; can be repeated (default: all)",
    )
    parser.add_argument(
        "--results",
        type=Path,
        default=results.FOLDER / "latest.json",
        metavar="FILE",
        help="where to save the peers' times; other rows in the file are kept",
    )
    arguments = parser.parse_args()
    workloads = matching(arguments.pattern)
    if not workloads:
        parser.error(f"no row matches {arguments.pattern!r}; --list prints the rows")
    if arguments.baseline and not (arguments.baseline / "fastdl" / "__init__.py").exists():
        parser.error(f"{arguments.baseline} is not a checkout of fastdl")

    failures: list[str] = []
    if arguments.list:
        print(*(workload.description for workload in workloads), sep="\n")
    elif arguments.baseline:
        comparisons, failures = baseline.compare(workloads, arguments.baseline)
        print(f"\n{baseline.summary(comparisons)}")
    else:
        libraries = ["fastdl", *arguments.library] if arguments.library else results.LIBRARIES
        found = peers.time_workloads(workloads, libraries, arguments.results)
        failures = report.failures(found)
        print(report.everything(found))
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
