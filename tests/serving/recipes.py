"""Runs the Python blocks of docs/serving.md on the tiny model."""

import re

from tests import support
from tests.serving import chatty

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = chatty.turns("Why is the sky blue?")


def blocks():
    page = (support.ROOT / "docs/serving.md").read_text()
    return re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)


def run(containing, replacements=None):
    (code,) = (code for code in blocks() if containing in code)
    for old, new in {GRANITE: chatty.folder(), **(replacements or {})}.items():
        code = code.replace(old, str(new))
    names = {}
    exec(code, names)
    return names
