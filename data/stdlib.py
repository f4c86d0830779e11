"""The built-in corpora: the functions and methods of the standard library, or of packages."""

import ast
import sysconfig
import tokenize
import warnings
from collections import Counter
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from system.errors import UserError

ROOT = Path(sysconfig.get_path("stdlib"))
PACKAGE = "package:"
TESTS = {"test", "tests"}
# Other people's packages, and the parts that only some installations have.
LEFT_OUT = TESTS | {"site-packages", "dist-packages", "idlelib", "lib2to3", "turtledemo"}
LEFT_OUT |= {"distutils", "encodings", "pydoc_data"}
LONGEST = 2048  # characters; long functions would fill most rows alone
LONGEST_IN_PACKAGE = 8192


def modules(source: str) -> dict[Path, Path]:
    """Each Python file of the source, and its path from where it is installed."""
    if source == "stdlib":
        tops = [path for path in sorted(ROOT.iterdir()) if path.name not in LEFT_OUT]
    else:
        names = source.removeprefix(PACKAGE).split(",")
        tops = [top for name in names for top in locations(name.strip())]
    left_out = LEFT_OUT if source == "stdlib" else TESTS
    found = {}
    for top in tops:
        for path in sorted(top.rglob("*.py")) or [top]:
            module = path.relative_to(top.parent)
            if path.suffix == ".py" and not left_out.intersection(module.parts):
                found[path] = module
    return found


def locations(package: str) -> list[Path]:
    # Finding a dotted name would import its parent.
    spec = find_spec(package) if package.isidentifier() and package != "__main__" else None
    if spec is None:
        raise UserError(
            f"{PACKAGE}{package} is not an installed top-level package; install it, or give the "
            f"name that it is imported by, as in {PACKAGE}torch"
        )
    return [Path(path) for path in spec.submodule_search_locations or [str(spec.origin)]]


def functions(
    source: str = "stdlib", notes: Counter[str] | None = None
) -> Iterator[tuple[str, str]]:
    """Each distinct function, dedented, and the name of its module."""
    longest = LONGEST if source == "stdlib" else LONGEST_IN_PACKAGE
    seen = set()
    for path, module in modules(source).items():
        try:
            with tokenize.open(path) as file, warnings.catch_warnings(action="ignore"):
                lines = file.readlines()
                tree = ast.parse("".join(lines))
        except (SyntaxError, ValueError, RecursionError):
            if notes is not None:
                notes["files skipped since this Python cannot parse them"] += 1
            continue
        for node in definitions(tree):
            first = min(part.lineno for part in [node, *node.decorator_list]) - 1
            indent = lines[first][: node.col_offset]
            text = "".join(line.removeprefix(indent) for line in lines[first : node.end_lineno])
            if len(text) <= longest and text not in seen:
                seen.add(text)
                yield text, module.as_posix()


def definitions(parent: ast.AST) -> Iterator[ast.FunctionDef | ast.AsyncFunctionDef]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node
        elif not isinstance(node, ast.expr):
            yield from definitions(node)
