"""Remembers the answer to a request, so that a repeated one needs neither Hydra nor the cache's records."""

import glob
import json
import math
import os
import shutil
import socket
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from stages.config.versions import sources_hash, tokenizer_libraries
from stages.files import digest_of, read_cached_json, write_atomically
from stages.hub_client import HubError
from stages.libraries import default_engine, library_version
from stages.models import hub
from stages.store.digests import Stamp, stamp

ENVIRONMENT = [
    "LMSTAGES_DATA",
    "HF_ENDPOINT",
    "HF_HUB_OFFLINE",
    "DVC_GLOBAL_CONFIG_DIR",
    "HOME",
    "LLAMA_CPP_LIB_PATH",
    "RAY_ADDRESS",
]
ENVIRONMENT += ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"]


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
    """For when a result is replaced or removed, which no memo watches."""
    shutil.rmtree(state / "memo", ignore_errors=True)


class Memo:
    def __init__(self, state: Path, request: Any) -> None:
        """`request` is JSON that holds all that the caller gave."""
        installation = [sys.version, sources_hash(), tokenizer_libraries(), library_version("torch"), default_engine()]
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
