"""The manual's links lead somewhere, and the README's chart shows the stored results."""

import json
import re
import runpy

import pytest

from harness import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_has_its_target(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_chart_and_the_table_show_the_stored_results():
    speedups = json.loads((ROOT / "benchmarks/results/replay.json").read_text())["geometric_mean"]
    chart = runpy.run_path(ROOT / "scripts/gain_chart.py")["chart"]
    assert (ROOT / "docs/gain.svg").read_text() == chart(speedups) + "\n"
    for column in ("no history: adaptive", "no history, shared"):
        assert "{:.2f}\N{MULTIPLICATION SIGN} / {:.2f}".format(*speedups[column]) in (ROOT / "README.md").read_text()
