"""Prints a Markdown page's code in one language: doc_blocks.py PAGE LANGUAGE"""

import re
import sys
import textwrap
from pathlib import Path

_FENCED = re.compile(r"^[ \t]*(```+|~~~+)(.*)\n((?:.*\n)*?)[ \t]*\1$", re.MULTILINE)


def blocks(page):
    """The language and the code of each fenced block."""
    return [(language.strip(), textwrap.dedent(code)) for _, language, code in _FENCED.findall(page.read_text())]


def code_in(page, language):
    return "".join(code for kind, code in blocks(page) if kind == language)


if __name__ == "__main__":
    print(code_in(Path(sys.argv[1]), sys.argv[2]), end="")
