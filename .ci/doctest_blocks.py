"""A MkDocs hook that shows a docstring's doctest as code. Markdown would read `>>>` as quotes."""

import re

from markdown import Extension
from markdown.preprocessors import Preprocessor
from mkdocs.plugins import event_priority


class _Fences(Preprocessor):
    def run(self, lines):
        doctest = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)
        return doctest.sub(r"```pycon\n\g<0>\n```", "\n".join(lines)).split("\n")


class _Doctests(Extension):
    def extendMarkdown(self, md):
        md.preprocessors.register(_Fences(md), "doctests", 28)  # Just before fenced code.


@event_priority(100)  # Before mkdocstrings copies the extensions.
def on_config(config):
    config.markdown_extensions.append(_Doctests())
