"""The code and the libraries that go into cache keys.

A digest of code leaves out comments, docstrings, layout and the text of messages, since those change no output. It is
the same on every supported Python.
"""

import ast
import hashlib
from contextlib import suppress
from functools import cache
from pathlib import Path

from stages.util.files import PACKAGE, TEMPLATE, json_bytes, md5_of, read_cached_json, read_json, write_atomically
from stages.util.libraries import library_version

VERSIONS_FILE = Path(__file__).with_name("versions.json")  # written by `make versions`
_MESSAGE_CALLS = ("UserError", "LoadError", "HubError", "NoSuchRole", "say", "warn", "progress")
_IGNORED_FIELDS = ("ctx", "kind", "type_comment", "type_ignores")


def stage_modules(stage: str) -> list[str]:
    """The modules that a stage's code starts from. A stage that loads a model is handed one of any kind."""
    kinds = sorted(PACKAGE.glob("models/*.py")) if stage in read_json(VERSIONS_FILE) else []
    return [f"stages.pipeline.{stage}", *(f"stages.models.{path.stem}" for path in kinds)]


def current_digest(stage: str) -> str:
    """Parsing the code takes a noticeable time, so the digest is cached beside Python's bytecode where it can be."""
    path = PACKAGE / "__pycache__" / f"{stage}.digest.json"
    cached = read_cached_json(path)
    if cached and cached["sources"] == sources_hash():
        return cached["digest"]
    digest = code_digest(PACKAGE, *stage_modules(stage))
    with suppress(OSError):
        write_atomically(path, json_bytes({"sources": sources_hash(), "digest": digest}))
    return digest


@cache
def sources_hash() -> str:
    """Changes with any edit to the package."""
    paths = sorted([*PACKAGE.rglob("*.py"), *PACKAGE.glob("reporting/page.*"), VERSIONS_FILE, TEMPLATE / "dvc.yaml"])
    return md5_of(b"\0".join(path.read_bytes() for path in paths))


@cache
def stage_version(stage: str) -> str:
    """The stage's version in cache keys. By default it is the digest of the code, so every fix reaches every cache.

    A stage that runs a model is costly to repeat, so it keeps its recorded version while its digest is the recorded
    one.
    """
    recorded, digest = read_json(VERSIONS_FILE).get(stage), current_digest(stage)
    if recorded is None:
        return digest
    if digest == recorded["digest"]:
        return str(recorded["version"])
    return f"{recorded['version']}+{digest}"


def tokenizer_libraries() -> dict[str, str | None]:
    """The versions of the libraries that can build a different tokenizer from the same files."""
    return {name: library_version(name) for name in ("transformers", "tokenizers", "mistral-common")}


def code_digest(package: Path, *modules: str) -> str:
    digest = hashlib.sha256()
    for path in imported_files(package, *modules):
        digest.update(_parse(path)[0].encode())
        for resource in (path.with_suffix(suffix) for suffix in (".html", ".js")):
            if resource.exists():
                digest.update(resource.read_text("utf-8").encode())  # read as text, since a checkout may have CRLF
    return digest.hexdigest()[:16]


def imported_files(package: Path, *modules: str) -> list[Path]:
    """The modules' files, and those that they import at any depth, inside functions too."""
    found: dict[str, Path] = {}
    pending = list(modules)
    while pending:
        name = pending.pop()
        top, *inner = name.split(".")
        if top == package.name and inner and name not in found:
            path = package.joinpath(*inner).with_suffix(".py")
            if path.name in _names_in(path.parent):
                found[name] = path
                pending += _parse(path)[1]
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
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            imports += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return canonical_form(tree), imports
