"""The project's own source, as it was when this process began: its files, and what they say."""

import ast
import hashlib
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

HOME = Path(__file__).resolve().parents[1]
SCRIPTS: tuple[str, ...] = (
    "train.py",
    "sample.py",
    "compare.py",
    "export.py",
    "masks.py",
    "data/prepare.py",
)
SCRIPTS += ("tools/draw.py", "tools/harness.py")
UNSAID = {"annotation", "returns", "kind", "type_comment"}  # parts of the syntax that do nothing


@cache
def text(file: str) -> bytes:
    return (HOME / file).read_bytes()


@cache
def statements(file: str) -> list[ast.stmt]:
    return ast.parse(text(file)).body


def nested(nodes: list[Any]) -> Iterator[ast.AST]:
    """Statements at any depth. ast.walk would take ten times as long, over their expressions."""
    for node in nodes:
        yield node
        for part in ("body", "orelse", "finalbody", "handlers", "cases"):
            yield from nested(getattr(node, part, []))


@cache
def imported_by(file: str) -> list[str]:
    """The project's files that this one imports, at its top or in a function."""
    modules: list[list[str]] = []
    for node in nested(statements(file)):
        if isinstance(node, ast.Import):
            modules += [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = file.split("/")[: -node.level] if node.level else []
            package += node.module.split(".") if node.module else []
            modules += [[*package, alias.name] for alias in node.names]
    stems = {"/".join(parts[: i + 1]) for parts in modules for i in range(len(parts))}
    names = (stem + ending for stem in stems for ending in (".py", "/__init__.py"))
    return [name for name in names if (HOME / name).is_file()]


def reached(roots: Iterable[str], skipping: tuple[str, ...] = ()) -> list[str]:
    """These files and all that they import, short of those whose names start as in `skipping`."""
    found = list(roots)
    for file in found:
        found += [f for f in imported_by(file) if f not in found and not f.startswith(skipping)]
    return sorted(found)


def plain(node: Any) -> Any:
    """Syntax as nested lists, without docstrings, and the same in every version of Python."""
    if isinstance(node, list):
        return [plain(item) for item in node if not is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    parts = ((name, part) for name, part in ast.iter_fields(node) if name not in UNSAID)
    return [type(node).__name__, *((name, plain(p)) for name, p in parts if p not in (None, []))]


def is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def definitions(file: str) -> Iterator[tuple[set[str], ast.AST]]:
    """Each top-level statement, with the names that it defines. Imports come one name at a time."""
    for node in statements(file):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                whole = f"{getattr(node, 'module', '')} {alias.name}"
                yield {alias.asname or alias.name.split(".")[0]}, ast.alias(whole, alias.asname)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield {node.name}, without_settings(node)
        elif not is_docstring(node):
            names = (name for name in ast.walk(node) if isinstance(name, ast.Name))
            yield {name.id for name in names if isinstance(name.ctx, ast.Store)}, node


def without_settings(node: ast.FunctionDef | ast.ClassDef) -> ast.AST:
    """Config's settings and their checks count by the values that a run has, and not as code."""
    if node.name != "Config":
        return node
    return ast.Module([part for part in node.body if not is_setting(part)], [])


def is_setting(part: ast.stmt) -> bool:
    if isinstance(part, ast.AnnAssign):
        return "ClassVar" not in ast.unparse(part.annotation)
    return isinstance(part, ast.FunctionDef) and part.name == "__post_init__"


@cache
def digest(file: str, name: str = "") -> str:
    """Of what a file says, or one `name` in it with all that it uses there; not of the layout."""
    known = [(names, repr(plain(n)), isinstance(n, ast.alias)) for names, n in definitions(file)]
    kept = [entry for entry in known if (name in entry[0] if name else not entry[2])]
    for _, said, _ in kept:
        used = set(re.findall(r"\('id', '(\w+)'\)", said))
        kept += [entry for entry in known if entry[0] & used and entry not in kept]
    imports = sorted(said for _, said, is_import in kept if is_import)
    rest = [entry[1] for entry in known if entry in kept and not entry[2]]
    return hashlib.sha256(repr((imports, rest)).encode()).hexdigest()[:12]


def digests(root: str, skipping: tuple[str, ...]) -> dict[str, str]:
    """Of a file and those that it reaches, unless they are bare, as most __init__.py are."""
    return {file: digest(file) for file in reached([root], skipping) if any(definitions(file))}


@cache
def attributes() -> set[str]:
    """Every name that follows a dot or stands in quotes, as that of a setting in use does."""
    found = [node for file in FILES for top in statements(file) for node in ast.walk(top)]
    names = {node.attr for node in found if isinstance(node, ast.Attribute)}
    return names | {str(node.value) for node in found if isinstance(node, ast.Constant)}


def copy_to(folder: Path) -> None:
    """Enough to run every command from there."""
    configs = (path.relative_to(HOME).as_posix() for path in HOME.glob("configs/**/*.yaml"))
    for file in (*FILES, *configs):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_bytes(text(file))


# Read now, so that an edit made while a run is going is not taken for the code that it runs.
FILES = reached(script for script in SCRIPTS if (HOME / script).exists())
