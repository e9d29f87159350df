"""Writes the saved results into the generated blocks of the docs, and draws the chart."""

import re
import sys

from bench.data.probes import time_per_row
from bench.harness import chart, report, results
from bench.harness.process import CHECKOUT
from bench.harness.results import Result
from bench.probes import PROBES
from bench.workloads import WORKLOADS

GENERATED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def tables(found: list[Result]) -> dict[str, str]:
    """The Markdown for each generated block that comes from timed rows."""
    chosen = [result for result in found if result.workload.kind != "random"]
    random = [result for result in found if result.workload.kind == "random"]
    failures = "".join(f"\n\n**{failure}**" for failure in report.failures(found))
    return {
        "setting": report.setting(found) + failures,
        "headline": report.headline(found),
        "summary": report.summary(found),
        "losses": report.losses(chosen),
        "operations": report.operations(chosen),
        "breadth": report.worst(random, 15),
        "time_per_row": time_per_row(found),
    }


def fill(page: str, blocks: dict[str, str]) -> str:
    """Replaces the page's generated blocks. Those that are not in `blocks` stay as they are."""

    def replacement(match: re.Match[str]) -> str:
        start, name, end = match.groups()
        return f"{start}\n{blocks[name]}\n\n{end}" if name in blocks else match[0]

    return GENERATED.sub(replacement, page)


def main() -> None:
    found = results.load(results.DOCS_ROWS)
    if len(found) < len(WORKLOADS):
        saved = {result.workload.id for result in found}
        topics = {each.topic: None for each in WORKLOADS.values() if each.id not in saved}
        sys.exit(
            f"Nothing was written, because {len(WORKLOADS) - len(found)} rows have no result. "
            f"`make bench-docs ROWS='^({'|'.join(topics)}) '` times their topics."
        )
    saved_probes = results.read_entries(results.DOCS_PROBES)
    probes = {name: text for name, text in saved_probes.items() if text}
    blocks = tables(found) | probes
    for page in [CHECKOUT / "README.md", *CHECKOUT.glob("docs/**/*.md")]:
        page.write_text(fill(page.read_text(), blocks))
    chart.draw(found, CHECKOUT / "docs" / "images" / "speedups.png")

    problems = report.failures(found)
    problems += [f"The probe {name} has no result." for name in PROBES if name not in probes]
    if problems:
        sys.exit("\n".join(["The docs were written, but are incomplete.", *problems]))


if __name__ == "__main__":
    main()
