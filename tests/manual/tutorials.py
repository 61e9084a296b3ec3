"""The files and the commands of a tutorial, as its reader would copy them."""

import re

from harness import REPO


def blocks(page, language):
    text = (REPO / "docs" / page).read_text()
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def save_files(page, folder):
    """Each block of Python that begins with a comment that names its file."""
    for block in blocks(page, "python"):
        if name := re.match(r"# (\w+\.py)\n", block):
            (folder / name[1]).write_text(block)
