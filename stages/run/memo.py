"""Remembers the answer to a request, and records the files, hub commits and GPU that the answer depends on."""

import glob
import json
import math
import os
import re
import shutil
import socket
import sys
import time
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from stages.messages import UserError, warn
from stages.models.engines import installed_engines
from stages.planning.versions import sources_hash
from stages.store.digests import Stamp, is_settled, stamp
from stages.store.dvc_cache import Store
from stages.store.notes import note_key, read_notes, write_note
from stages.store.remote import Remote
from stages.util import hub
from stages.util.external import Answer, HubAnswer
from stages.util.files import digest_of, json_bytes, read_cached_json, write_atomically
from stages.util.hub import HubError
from stages.util.libraries import library_version, tokenizer_libraries

ENVIRONMENT = [
    "LMSTAGES_DATA",
    "HF_ENDPOINT",
    "HF_HUB_OFFLINE",
    "DVC_GLOBAL_CONFIG_DIR",
    "HOME",
    "RAY_ADDRESS",
]
ENVIRONMENT += ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"]
FRESH_SECONDS = 600  # how long the commit of a dataset's or a tokenizer's branch is reused


@dataclass
class Validity:
    """What must stay the same for a remembered answer to hold."""

    watched: dict[str, Stamp] = field(default_factory=dict)  # local files and folders
    commits: dict[str, str] = field(default_factory=dict)  # by "repository branch"; the hub is asked each time
    expires: float = math.inf

    def holds(self) -> bool:
        if time.time() >= self.expires or any(stamp(path) != seen for path, seen in self.watched.items()):
            return False
        try:
            return all(hub.commit_of(*branch.split(" ", 1)) == commit for branch, commit in self.commits.items())
        except HubError:
            return False


def forget_all(state: Path) -> None:
    """Delete every memo."""
    shutil.rmtree(state / "memo", ignore_errors=True)


class Memo:
    def __init__(self, state: Path, request: Any) -> None:
        """`request` is JSON that holds all that the caller gave."""
        installation: list[Any] = [sys.version, sources_hash(), tokenizer_libraries(), installed_engines()]
        installation.append(library_version("lm-eval"))
        gpus = [socket.gethostname(), *map(stamp, [*sorted(glob.glob("/dev/nvidia[0-9]*")), "/dev/kfd"])]
        context = [str(state), os.getcwd(), installation, gpus, *map(os.environ.get, ENVIRONMENT)]
        self._path = state / "memo" / digest_of([request, context])

    def read(self) -> Any:
        """The remembered answer, or None if there is none or something that it depended on has changed."""
        memo = read_cached_json(self._path) or {}
        if memo.pop("checksum", None) != digest_of(memo) or not Validity(**memo["validity"]).holds():
            return None
        return memo["answer"]

    def write(self, answer: Any, validity: Validity) -> None:
        memo = {"answer": answer, "validity": asdict(validity)}
        with suppress(OSError):  # a read-only home works without memos
            write_atomically(self._path, json.dumps(memo | {"checksum": digest_of(memo)}).encode())


class RecordingPins:
    """The `Pins` of one request. A memo of the request's answer holds under `validity`."""

    def __init__(self, stores: list[Store]) -> None:
        self._stores = stores
        self.remote: Remote | None = None
        self.will_score = False
        self.validity = Validity()
        self._answers: dict[Hashable, Any] = {}

    def watch(self, paths: Iterable[str | Path]) -> None:
        watched = self.validity.watched
        for path in map(os.path.abspath, paths):
            if path not in watched:
                watched[path] = stamp(path)
                if not is_settled(watched[path]):
                    self.forbid_memo()

    def forbid_memo(self) -> None:
        self.validity.expires = 0

    def digest(self, path: str | Path, algorithm: str = "sha256") -> str:
        self.watch([path])
        return self._stores[-1].digests.of(path, algorithm)

    def once(self, name: Hashable, work: Callable[[], Answer]) -> Answer:
        if name not in self._answers:
            self._answers[name] = work()
        return self._answers[name]

    def has_gpu(self) -> bool:
        """Whether torch finds a GPU. Importing torch is slow, so the answer is cached until the devices change."""
        memo = Memo(self._stores[-1].state, "has a GPU")
        if (answer := memo.read()) is None:
            import torch

            memo.write(answer := torch.cuda.is_available(), Validity())
        return answer

    def model_commit(self, repository: str, revision: str, is_scored: bool) -> str:
        def ask() -> dict[str, Any]:
            commit = hub.commit_of(repository, revision)
            hub.remember_branch(repository, revision, commit)
            return {"commit": commit}

        name, always = f"model {repository} {revision}", is_scored and self.will_score
        answer = self.once(
            (name, always), lambda: self._answer(name, ask, lambda: hub.cached_commit(repository, revision), always)
        )
        if always:
            self._answers[name, False] = answer  # so that its tokenizer comes from the same commit
            self.validity.commits[f"{repository} {revision}"] = answer["commit"]
        return answer["commit"]

    def ask_hub(
        self, name: str, ask: Callable[[], dict[str, Any]], offline: Callable[[], HubAnswer | None] | None = None
    ) -> dict[str, Any]:
        return self.once(name, lambda: self._answer(name, ask, offline, always=False))

    def _answer(
        self, name: str, ask: Callable[[], dict[str, Any]], offline: Callable[[], HubAnswer | None] | None, always: bool
    ) -> dict[str, Any]:
        """Ask the hub, or reuse a recent answer. A failed request is never remembered."""
        store = self._stores[-1]
        path = store.state / "asked" / digest_of([name, os.environ.get("HF_ENDPOINT"), "answered"])
        known = read_cached_json(path)
        if always or not known or known["until"] < time.time():
            try:
                content = ask()
            except UserError as failure:
                # In offline mode the hub was not asked at all, and its cache's answer keeps as a real one does.
                is_offline = hub.is_offline() and not always
                self.validity.expires = min(self.validity.expires, time.time() + FRESH_SECONDS if is_offline else 0)
                return self._earlier_answer(name, offline, failure, always)
            names_a_commit = re.search(r" [0-9a-f]{40}$", name)
            until = math.inf if names_a_commit else time.time() + FRESH_SECONDS
            known = {"content": content, "time": time.time(), "until": until}
            write_atomically(path, json_bytes(known))
        write_note(store, name, known["content"], known["time"])  # for machines that cannot reach the hub
        if not always:
            self.validity.expires = min(self.validity.expires, known["until"])
        return known["content"]

    def _earlier_answer(
        self, name: str, offline: Callable[[], HubAnswer | None] | None, failure: UserError, always_warn: bool
    ) -> dict[str, Any]:
        if self.remote:
            self.remote.pull_records(note_key(name))
        local = offline() if offline else None
        answers = [local] if local else []
        answers += [HubAnswer(note.fact, note.time) for store in self._stores for note in read_notes(store, name)]
        if not answers:
            raise failure
        latest = max(answers, key=lambda answer: answer.time).content
        if (commit := latest.get("commit")) and (always_warn or local is None or commit != local.content["commit"]):
            warn(f"The hub did not answer for the {name.removesuffix(' None')}; using commit {commit[:12]}.")
        return latest
