"""Every page of the manual can be found. tests/manual follows their examples."""

import re

from programs import ROOT

DOCS = ROOT / "docs"


def links_of(page):
    return re.findall(r"\]\((?!https?:)([^)# ]*)#?([^) ]*)\)", page.read_text())


def test_every_page_is_in_the_index():
    indexed = {DOCS / target for target, _ in links_of(DOCS / "README.md")}
    assert set(DOCS.rglob("*.md")) - indexed == {DOCS / "README.md"}


def test_every_link_leads_somewhere():
    for page in (*ROOT.glob("*.md"), *DOCS.rglob("*.md")):
        for target, anchor in links_of(page):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert anchor in anchors, f"{page}: {target}#{anchor}"
