"""Finds the cached outputs that hold the text of removed results, so that a push leaves them out."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from stages.messages import UserError
from stages.result.result import Result
from stages.store.dvc_cache import hash_of
from stages.store.outputs import StoredOutput

_SHARED_BY_TEXTS = ("tokenizer", "reference")  # an empty reference is the same for every text
Read = tuple[str, frozenset[tuple[str, str]]]  # a stage, and the hash of each path that was read of its output


def outputs_of_removed(results: list[Result], outputs: list[StoredOutput]) -> list[StoredOutput]:
    """The outputs that led to a removed result and to no other, and all that was made from those."""
    if not any(result.removed for result in results):
        return []
    lineage = _Lineage(outputs)
    private = lineage.ancestors(_manifests(one for one in results if one.removed))
    private -= lineage.ancestors(_manifests(one for one in results if not one.removed))
    while more := {one.tree for one in outputs if one.tree not in private and lineage.is_made_from(one, private)}:
        private |= more
    return [output for output in outputs if output.tree in private]


def _manifests(results: Iterable[Result]) -> list[dict[str, Any]]:
    found = []
    for result in results:
        with suppress(UserError):  # its files are lost or purged
            found.append(result.json("manifest"))
    return found


class _Lineage:
    def __init__(self, outputs: list[StoredOutput]) -> None:
        self._outputs = {output.tree: output for output in outputs}
        self._makers: dict[Read, set[str]] = {}

    def ancestors(self, manifests: list[dict[str, Any]]) -> set[str]:
        found: set[str] = set()
        while manifests:
            new = set().union(*self._inputs(manifests.pop())) - found
            found |= new
            manifests += (self._outputs[tree].manifest for tree in new)
        return found

    def is_made_from(self, output: StoredOutput, trees: set[str]) -> bool:
        return any(makers and makers <= trees for makers in self._inputs(output.manifest))

    def _inputs(self, manifest: dict[str, Any]) -> list[set[str]]:
        """For each folder that a stage read, the outputs that have those very files."""
        unlisted = [one for one in manifest["settings"].get("unlisted_inputs", []) if isinstance(one, dict)]
        return [self._makers_of(read) for hashes in (manifest["inputs"], *unlisted) for read in _reads(hashes)]

    def _makers_of(self, read: Read) -> set[str]:
        if read not in self._makers:
            stage, hashes = read
            alike = (output for output in self._outputs.values() if output.stage == stage)
            self._makers[read] = {
                one.tree for one in alike if all(hash_of(one.listing, path) == md5 for path, md5 in hashes)
            }
        return self._makers[read]


def _reads(hashes: dict[str, str]) -> list[Read]:
    """Group paths such as out/eval/chunk/data by the stage that wrote them."""
    by_stage: dict[str, set[tuple[str, str]]] = {}
    for path, md5 in hashes.items():
        stage, _, inside = path.removeprefix("out/").removeprefix("train/").removeprefix("eval/").partition("/")
        by_stage.setdefault(stage, set()).add((inside, md5))
    return [(stage, frozenset(read)) for stage, read in by_stage.items() if stage not in _SHARED_BY_TEXTS]
