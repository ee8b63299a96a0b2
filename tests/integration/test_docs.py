"""The Python blocks of the README and the manual run, each page from top to bottom."""

import re
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unoptimized")]

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RELEASED_PROGRAMS = Path(__file__).with_name("released_programs.md")


def extract_code(markdown):
    return "\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", markdown))


def split_sections(markdown):
    """Returns the text under each second-level heading, by heading."""
    _, *parts = re.split(r"(?m)^## (.*)\n", markdown)
    return dict(zip(parts[::2], parts[1::2], strict=True))


PROGRAMS = {
    page.name: code for page in PAGES if (code := extract_code(page.read_text()))
} | {
    f"released {name}": extract_code(section)
    for name, section in split_sections(RELEASED_PROGRAMS.read_text()).items()
}


def test_the_pages_with_code_are_found():
    current = {"README.md", "recipes.md", "proof.md", "calculus.md"}
    released = {"released README.md", "released docs/recipes.md"}
    assert current | released <= {name for name, code in PROGRAMS.items() if code}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_program_runs_and_prints_no_nan_or_none(name, capsys):
    exec(compile(PROGRAMS[name], name, "exec"), {})
    assert not re.search(r"\b(nan|None)\b", capsys.readouterr().out)
