"""Imports point down only, and the public interface stays as it is."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import tokenloss

SOURCE = Path(tokenloss.__file__).parent
# A module may import from its own layer and from those before it.
LAYERS = [
    {"torch_compat"},
    {"backends", "checks"},
    {"parallel", "meter"},
    {"engine", "shards"},
    {"lazy"},
    {"logits"},
    {"outputs"},
    {"head", "tokens"},
    {"losses"},
    {"operations"},
    {"compat", "hf", "_measure"},
    {"_model_steps", "integrations"},
    {"__init__", "__main__"},
]
HEIGHT = {name: height for height, layer in enumerate(LAYERS) for name in layer}


@pytest.mark.parametrize(
    "file", sorted(x.relative_to(SOURCE) for x in SOURCE.rglob("*.py")), ids=str
)
def test_imports_point_down(file):
    imports = list(ast.walk(ast.parse((SOURCE / file).read_text("utf-8"))))
    whole = {alias.name for x in imports if isinstance(x, ast.Import) for alias in x.names}
    assert file.name == "__main__.py" or not any(x.startswith("tokenloss") for x in whole)
    for node in (x for x in imports if isinstance(x, ast.ImportFrom)):
        for alias in node.names:
            package, *inner = f"{node.module}.{alias.name}".split(".")
            if package == "tokenloss":
                assert HEIGHT[inner[0]] <= HEIGHT[file.parts[0].removesuffix(".py")], node.module


def interface():
    for module in (tokenloss, tokenloss.compat, tokenloss.hf):
        for name in module.__all__:
            if callable(value := getattr(module, name)):
                signature = inspect.signature(
                    getattr(value, "apply", value) if "Log" in name else value
                )
                parameters = [x.replace(annotation=x.empty) for x in signature.parameters.values()]
                bare = "" if name == "Logits" else inspect.Signature(parameters)
                yield f"{module.__name__}.{name}{bare}"


def adapters():
    """Read from their source, because importing an adapter needs its framework."""
    for file in sorted(SOURCE.glob("integrations/[a-z]*.py")):
        body = ast.parse(file.read_text("utf-8")).body
        for node in (x for x in body if not getattr(x, "name", "_").startswith("_")):
            own = (x for x in node.body if getattr(x, "name", None) == "__init__")
            function = next(own, None) if isinstance(node, ast.ClassDef) else node
            for argument in (x for x in ast.walk(node) if isinstance(x, ast.arg)):
                argument.annotation = None
            bare = ast.unparse(function.args).removeprefix("self, ") if function else ""
            yield f"tokenloss.integrations.{file.stem}.{node.name}({bare})"


def test_the_public_names_and_signatures():
    """A new name or keyword is added to the list. Nothing in it may go or change."""
    listed = Path(__file__).with_name("interface.txt").read_text().splitlines()
    assert [*interface(), *adapters()] == listed


def test_importing_the_library_imports_no_adapter():
    code = "import sys, tokenloss; assert 'tokenloss.integrations' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=SOURCE.parent)
