"""The versions that go into cache keys: each stage's own, and those of the libraries that build a tokenizer."""

from contextlib import suppress
from functools import cache
from pathlib import Path

from stages.config.code_digest import code_digest
from stages.files import json_bytes, md5_of, read_cached_json, read_json, write_atomically
from stages.libraries import library_version
from stages.paths import PACKAGE, TEMPLATE

VERSIONS_FILE = Path(__file__).with_name("versions.json")  # written by `make versions`


def current_digest(stage: str) -> str:
    """Parsing the code takes a noticeable time, so the digest is cached beside Python's bytecode where it can be."""
    path = PACKAGE / "__pycache__" / f"{stage}.digest.json"
    cached = read_cached_json(path)
    if cached and cached["sources"] == sources_hash():
        return cached["digest"]
    digest = code_digest(PACKAGE, f"stages.pipeline.{stage}")
    with suppress(OSError):
        write_atomically(path, json_bytes({"sources": sources_hash(), "digest": digest}))
    return digest


@cache
def sources_hash() -> str:
    """Changes with any edit to the package."""
    paths = sorted([*PACKAGE.rglob("*.py"), *PACKAGE.glob("reporting/*.html"), VERSIONS_FILE, TEMPLATE / "dvc.yaml"])
    return md5_of(b"\0".join(path.read_bytes() for path in paths))


@cache
def stage_version(stage: str) -> str:
    """The version alone while the stage's code is as recorded for it. After a local edit, the code's digest too."""
    recorded, digest = read_json(VERSIONS_FILE)[stage], current_digest(stage)
    if digest == recorded["digest"]:
        return str(recorded["version"])
    return f"{recorded['version']}+{digest}"


def tokenizer_libraries() -> dict[str, str | None]:
    """Another version of these can build another tokenizer from the same files."""
    return {name: library_version(name) for name in ("transformers", "tokenizers", "mistral-common")}
