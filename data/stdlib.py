"""The built-in corpus: the functions and methods of this Python's standard library."""

import ast
import sysconfig
import tokenize
import warnings
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(sysconfig.get_path("stdlib"))
# Tests, other people's packages, and the parts that only some installations have.
LEFT_OUT = {"test", "tests", "site-packages", "dist-packages", "idlelib", "lib2to3", "turtledemo"}
LEFT_OUT |= {"distutils", "encodings", "pydoc_data"}
LONGEST = 2048  # characters; long functions would fill most rows alone


def functions() -> Iterator[tuple[str, str]]:
    """Each distinct function, dedented, and the name of its module."""
    tops = (path for path in sorted(ROOT.iterdir()) if path.name not in LEFT_OUT)
    paths = [path for top in tops for path in (sorted(top.rglob("*.py")) or [top])]
    seen = set()
    for path in paths:
        module = path.relative_to(ROOT)
        if path.suffix != ".py" or LEFT_OUT.intersection(module.parts):
            continue
        with tokenize.open(path) as file, warnings.catch_warnings(action="ignore"):
            lines = file.readlines()
            tree = ast.parse("".join(lines))
        for node in definitions(tree):
            first = min(part.lineno for part in [node, *node.decorator_list]) - 1
            indent = lines[first][: node.col_offset]
            text = "".join(line.removeprefix(indent) for line in lines[first : node.end_lineno])
            if len(text) <= LONGEST and text not in seen:
                seen.add(text)
                yield text, module.as_posix()


def definitions(parent: ast.AST) -> Iterator[ast.FunctionDef | ast.AsyncFunctionDef]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node
        elif not isinstance(node, ast.expr):
            yield from definitions(node)
