"""The pages of the manual, and the code in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]}


def text_of(page):
    return PAGES[page].read_text("utf-8")


def blocks(page, language="python"):
    """Each block of code in that language, with the heading that it stands under."""
    heading = ""
    for match in re.finditer(r"(?ms)^#+ ([^\n]*)|^```(\w*)\n(.*?)^```", text_of(page)):
        heading = match[1] or heading
        if match[2] == language:
            yield heading, match[3]
