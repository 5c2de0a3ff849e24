"""Every relative link in the documentation leads to a file and a heading that exist."""

import re

from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def read_prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def list_anchors(page):
    """Return the anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def list_links(page):
    """Return the file and the anchor of each relative link."""
    links = []
    for target in re.findall(r"\]\(([^)\s]+)\)", read_prose(page)):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            links.append(((page.parent / path).resolve() if path else page, anchor))
    return links


def test_every_relative_link_and_anchor_resolves():
    broken = []
    for page in PAGES:
        for file, anchor in list_links(page):
            if not file.exists() or (anchor and anchor not in list_anchors(file)):
                broken.append(f"{page.relative_to(ROOT)} -> {file}#{anchor}")
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {file for file, _ in list_links(ROOT / "README.md")}
    assert [page for page in ROOT.glob("docs/**/*.md") if page.resolve() not in linked] == []
