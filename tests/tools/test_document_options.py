import re

from tools.document_options import DOCS, pages


def test_the_tables_of_options_are_current():
    assert [path.name for path, text in pages().items() if path.read_text(encoding="utf-8") != text] == [], "make docs"


def test_every_link_between_pages_leads_somewhere():
    broken = []
    for page in [DOCS.parent / "README.md", *DOCS.glob("*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / name if name else page
            text = target.read_text(encoding="utf-8") if anchor and target.exists() else ""
            titles = [re.sub(r"[^\w -]", "", line).lower() for line in re.findall(r"^#+ (.*)", text, re.MULTILINE)]
            if not target.exists() or (anchor and anchor not in [title.replace(" ", "-") for title in titles]):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []
