"""The code and the libraries that go into cache keys."""

from contextlib import suppress
from functools import cache
from pathlib import Path

from stages.config.code_digest import code_digest
from stages.files import json_bytes, md5_of, read_cached_json, read_json, write_atomically
from stages.libraries import library_version
from stages.paths import PACKAGE, TEMPLATE

VERSIONS_FILE = Path(__file__).with_name("versions.json")  # written by `make versions`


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
    """The digest of the stage's code, so that every fix reaches every cache.

    Running a model is dear, so such a stage has a version instead, for as long as its code is as recorded for it.
    """
    recorded, digest = read_json(VERSIONS_FILE).get(stage), current_digest(stage)
    if recorded is None:
        return digest
    if digest == recorded["digest"]:
        return str(recorded["version"])
    return f"{recorded['version']}+{digest}"


def tokenizer_libraries() -> dict[str, str | None]:
    """Another version of these can build another tokenizer from the same files."""
    return {name: library_version(name) for name in ("transformers", "tokenizers", "mistral-common")}
