"""The manual's links resolve, and it names exactly the config's keys."""

import re
from dataclasses import fields
from pathlib import Path

from trainer.config.schema import Config

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
PAGES = {*MANUAL, *ROOT.glob("*.md"), *ROOT.glob("examples/*/README.md")}
KEYS = {group.name: {key.name for key in fields(group.type)} for group in fields(Config)}
FILE_ENDINGS = {"gguf", "json", "jsonl", "log", "md", "py", "yaml"}


def text_of(page):
    return page.read_text(encoding="utf-8")


def anchors(page):
    prose = re.sub(r"```.*?```", "", text_of(page), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_resolves():
    for page in PAGES:
        for link in re.findall(r"\]\((?!https:)(\S+?)\)", text_of(page)):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {link}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {link}"


def test_every_key_is_named():
    manual = "\n".join(map(text_of, MANUAL))
    for group, keys in KEYS.items():
        for key in keys - {"kind"}:
            pattern = rf"`{key}`|\b{group}\.{key}\b|^{key}:"
            assert re.search(pattern, manual, re.MULTILINE), f"{group}.{key}"


def test_every_named_key_exists():
    for page in PAGES:
        for group, key in re.findall(rf"(?<![\w./])({'|'.join(KEYS)})\.(\w+)", text_of(page)):
            assert key in KEYS[group] | FILE_ENDINGS, f"{page.name}: {group}.{key}"
