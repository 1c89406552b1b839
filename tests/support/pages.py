"""The manual's pages, read as Markdown: their fenced blocks, links and anchors."""

import re
from collections import Counter
from dataclasses import dataclass

from markdown_it import MarkdownIt
from places import ROOT

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]


@dataclass(frozen=True)
class Block:
    line: int
    language: str
    label: str
    """What follows the language: a file's name, `output` or `diagram`."""
    text: str


def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page):
    for token in _tokens(page):
        if token.type in ("fence", "code_block"):
            language, _, label = token.info.strip().partition(" ")
            yield Block(token.map[0] + 1, language, label, token.content)


def links(page):
    for token in _tokens(page):
        for child in token.children or ():
            if child.type in ("link_open", "image"):
                yield child.attrs.get("href") or child.attrs["src"]


def anchors(page):
    """As GitHub makes them from headings."""
    tokens, seen = _tokens(page), Counter()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(child.content for child in tokens[index + 1].children)
            slug = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            yield f"{slug}-{seen[slug]}" if seen[slug] else slug
            seen[slug] += 1
