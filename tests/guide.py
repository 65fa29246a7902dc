"""The example in docs/new-operator.md."""

import re

from tests.processes import ROOT

NEW_OPERATOR = ROOT / "docs/new-operator.md"


def examples_of_the_new_layer():
    """Return the page's files by name, and the program that uses them."""
    text = NEW_OPERATOR.read_text()
    files = dict(re.findall(r"```\w+\n(?://|#) (\S+)\n(.*?)```", text, re.DOTALL))
    return files, re.findall(r"```python\n(.*?)```", text, re.DOTALL)[-1]
