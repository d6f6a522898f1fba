"""The digests of code that go into cache keys.

A digest of code leaves out comments, docstrings, layout and the text of messages, since those change no output. It is
the same on every supported Python.
"""

import ast
import copy
import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from stages.util.files import PACKAGE, TEMPLATE, json_bytes, md5_of, read_cached_json, read_json, write_atomically

VERSIONS_FILE = Path(__file__).with_name("versions.json")  # written by `make versions`
_MESSAGE_CALLS = ("UserError", "LoadError", "HubError", "NoSuchRole", "say", "warn", "progress")
_IGNORED_FIELDS = ("ctx", "kind", "type_comment", "type_ignores")
# The code that the digest of a stage that loads a model, or of a kind of model, follows its imports into.
_RUNS_MODELS = ("models.", "scoring.", "tensors.", "pipeline.jobs", "windows.plan", "util.ragged", "util.gguf_file")
_ONLY_DESCRIBES = ("scoring.metrics", "models.engines")


def stage_version(stage: str, models: Iterable[Any] = ()) -> str:
    """The stage's version in cache keys. By default it is the digest of the code, so every fix reaches every cache.

    A stage that runs a model is costly to repeat. It keeps its recorded version while its own digest, and that of each
    kind of model that it loads, are the recorded ones.
    """
    recorded = recorded_versions()
    if stage not in recorded["stages"]:
        return current_digest(f"pipeline.{stage}")
    expected = {f"pipeline.{stage}": recorded["stages"][stage]["digest"]}
    for model in models:
        kinds = recorded["kinds"] if model.is_awaited else [type(model).__module__.rpartition(".")[2]]
        expected |= {f"models.{kind}": recorded["kinds"].get(kind) for kind in kinds}
    edited = [digest for module in expected if (digest := current_digest(module)) != expected[module]]
    return "+".join([str(recorded["stages"][stage]["version"]), *edited])


@cache
def recorded_versions() -> dict[str, Any]:
    return read_json(VERSIONS_FILE)


def covered_files(module: str) -> list[Path]:
    """The files in the digest of a module of the package, such as `pipeline.chunk` or `models.gguf`."""
    runs_models = module.startswith("models.") or module.removeprefix("pipeline.") in recorded_versions()["stages"]

    def follows(name: str) -> bool:
        return not runs_models or name == module or (name.startswith(_RUNS_MODELS) and name not in _ONLY_DESCRIBES)

    return imported_files(PACKAGE, module, follows)


@cache
def current_digest(module: str) -> str:
    """Parsing the code takes a noticeable time, so the digest is cached beside Python's bytecode where it can be."""
    path = PACKAGE / "__pycache__" / f"{module}.digest.json"
    cached = read_cached_json(path)
    if cached and cached["sources"] == sources_hash():
        return cached["digest"]
    digest = code_digest(covered_files(module))
    with suppress(OSError):
        write_atomically(path, json_bytes({"sources": sources_hash(), "digest": digest}))
    return digest


@cache
def sources_hash() -> str:
    """Changes with any edit to the package."""
    paths = sorted([*PACKAGE.rglob("*.py"), *PACKAGE.glob("reporting/page.*"), VERSIONS_FILE, TEMPLATE / "dvc.yaml"])
    return md5_of(b"\0".join(path.read_bytes() for path in paths))


def code_digest(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        digest.update(_parse(path)[0].encode())
        for resource in (path.with_suffix(suffix) for suffix in (".html", ".js")):
            if resource.exists():
                digest.update(resource.read_text("utf-8").encode())  # read as text, since a checkout may have CRLF
    return digest.hexdigest()[:16]


def imported_files(package: Path, module: str, follows: Callable[[str], bool] = lambda _: True) -> list[Path]:
    """The module's file, and those that it imports at any depth, inside functions too. Names are within the package."""
    found: dict[str, Path] = {}
    pending = [module]
    while pending:
        name = pending.pop()
        path = package.joinpath(*name.split(".")).with_suffix(".py")
        if name not in found and follows(name) and path.name in _names_in(path.parent):
            found[name], prefix = path, f"{package.name}."
            pending += [one.removeprefix(prefix) for one in _parse(path)[1] if one.startswith(prefix)]
    return [found[name] for name in sorted(found)]


def canonical_form(node: object) -> str:
    """Like `ast.dump`, whose output differs between versions of Python."""
    if isinstance(node, list):
        return "[" + ",".join(canonical_form(item) for item in node if not _changes_nothing(item)) + "]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in _MESSAGE_CALLS:
        return f"{node.func.id}()"
    if isinstance(node, ast.JoinedStr):  # some versions of Python put empty strings between an f-string's parts
        return "f" + canonical_form([part for part in node.values if getattr(part, "value", None) != ""])
    present = ((name, value) for name, value in ast.iter_fields(node) if value is not None and value != [])
    parts = (f"{name}={canonical_form(value)}" for name, value in present if name not in _IGNORED_FIELDS)
    return f"{type(node).__name__}({','.join(parts)})"


def _changes_nothing(statement: object) -> bool:
    """A docstring, or the `pass` that an empty body needs without one."""
    return isinstance(statement, ast.Pass) or (
        isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    )


@cache
def _names_in(folder: Path) -> set[str]:
    """The exact names of the files: on some file systems `exists` would take a class for a module of the same name."""
    return {path.name for path in folder.glob("*.py")}


@cache
def _parse(path: Path) -> tuple[str, list[str]]:
    """The file's canonical form, and the names that it imports."""
    tree = ast.parse(path.read_bytes())
    if "STAGE" in (definitions := _definitions(tree)):
        tree.body = _needed_by("run", definitions)
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            imports += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return canonical_form(tree), imports


def _definitions(tree: ast.Module) -> dict[str, ast.stmt]:
    """The statement that defines each of a module's names. An import of several names is split."""
    found: dict[str, ast.stmt] = {}
    for statement in tree.body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for alias in statement.names:
                found[alias.asname or alias.name] = alone = copy.copy(statement)
                alone.names = [alias]
        elif isinstance(statement, ast.FunctionDef | ast.ClassDef):
            found[statement.name] = statement
        else:
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement]
            found |= {name: statement for target in targets for name in _names(target, ast.Store)}
    return found


def _needed_by(name: str, definitions: dict[str, ast.stmt]) -> list[ast.stmt]:
    """The statements that a function needs. How a stage is planned is left out, since its settings are in the key."""
    needed, pending = set(), [name]
    while pending:
        if (name := pending.pop()) in definitions and name not in needed:
            needed.add(name)
            pending += _names(definitions[name], ast.Load)
    return [definitions[name] for name in sorted(needed)]


def _names(tree: ast.AST, use: type) -> list[str]:
    return [node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, use)]
