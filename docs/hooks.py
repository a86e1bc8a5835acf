"""Fits the repository's own texts to the site, so that none is written twice."""

import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    """MkDocs reads only docs/. The README becomes its front page."""
    for source in "README.md", "CONTRIBUTING.md", "CHANGELOG.md":
        page = "index.md" if source == "README.md" else source
        text = (ROOT / source).read_text("utf-8").replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
    return files


class Docstrings(griffe.Extension):
    """Spells out two short forms that Google's docstring style lacks."""

    def on_instance(self, *, obj, **_):
        if obj.docstring is None:
            return
        # Markdown would take a closing doctest for a quotation.
        text = re.sub(r"^>>> .*", "```pycon\n\\g<0>\n```", obj.docstring.value, flags=re.M | re.S)
        # Arguments that share a line, as in "mask, temperature: ...", get one each.
        obj.docstring.value = re.sub(
            r"^    (\w+(?:, \w+)+): (.*)",
            lambda line: "\n".join(f"    {name}: {line[2]}" for name in line[1].split(", ")),
            text,
            flags=re.M,
        )
