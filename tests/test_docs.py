"""The docs' option tables and links. `python tests/test_docs.py` rewrites the tables from the schemas."""

import re
from pathlib import Path

import pytest

from memopt_core import REGISTRY
from memopt_core.options import KernelOptions

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TABLE = re.compile(r"<!-- options: (\w+) -->\n(?:\|.*\n)*")


def table(name):
    common = KernelOptions.specs()
    specs = common if name == "common" else REGISTRY[name].schema.specs()
    rows = [
        f"| `{spec.name}` | `{spec.default!r}` | {spec.accepts} | {spec.help} |\n"
        for spec in specs.values()
        if name == "common" or spec != common.get(spec.name)
    ]
    return f"<!-- options: {name} -->\n| Option | Default | Values | Meaning |\n|---|---|---|---|\n" + "".join(rows)


@pytest.mark.parametrize("name", ["common", *REGISTRY])
def test_the_option_table_matches_the_schema(name):
    tables = [match[0] for page in PAGES for match in TABLE.finditer(page.read_text()) if match[1] == name]
    assert tables == [table(name)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_scripts_exist(page):
    text = page.read_text()
    paths = [page.parent / link for link in re.findall(r"\]\(([\w/.-]+\.md)", text)]
    paths += [ROOT / script for script in re.findall(r"(?:benchmarks|examples|scripts|tests)/[\w/]+\.(?:py|sh)", text)]
    assert [path for path in paths if not path.exists()] == []


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(TABLE.sub(lambda match: table(match[1]), page.read_text()))
