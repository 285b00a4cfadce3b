"""The manual's pages and their code blocks."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
RELEASED_DOCS = ROOT / "tests/released_manual"
PAGES = sorted(
    [
        ROOT / "README.md",
        ROOT / "results/README.md",
        *DOCS.glob("*.md"),
        *ROOT.glob("clusters/**/*.md"),
    ]
)


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)


def read_python_programs(page):
    """Return the programs of the released `page`, then the current ones that differ from those."""
    released = read_code_blocks(RELEASED_DOCS / page, "python")
    programs = [*released, *read_code_blocks(page, "python")]
    return list(dict.fromkeys(ast.unparse(ast.parse(program)) for program in programs))
