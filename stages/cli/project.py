"""What a project's dvc.yaml says about the user's own stages: their parameters, their outputs and their order."""

import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from stages.config.overrides import Overrides, from_params
from stages.messages import UserError
from stages.planning.given import Made, overlap
from stages.planning.graph import is_ours, load_stages
from stages.run.memo import Memo, Validity
from stages.run.request import Request
from stages.store.home import Home
from stages.util.files import md5_of


class Node(NamedTuple):
    """A stage as DVC reads it, with its variables filled in. The paths are absolute."""

    is_ours: bool
    deps: list[str]
    outs: list[str]


def request_in(home: Home) -> Request:
    """A request with the project's params.yaml, and with no keys of its own yet."""
    nodes = graph_of(home.root) if home.conf and "stages.configure" in _text(home.root / "dvc.yaml") else {}
    outputs = [path for node in nodes.values() if not node.is_ours for path in node.outs]
    return Request(home, {}, _params(home), made=Made(tuple(outputs)))


def graph_of(root: Path) -> dict[str, Node]:
    """The stages of the dvc.yaml in `root`, by DVC's names. It is empty if none of them is the user's."""
    entries = load_stages(root / "dvc.yaml")
    if all(is_ours(entry.get("do", entry).get("cmd")) for entry in entries.values()):
        return {}
    texts = [_text(root / name) for name in ("dvc.yaml", "params.yaml")]
    memo = Memo(Home(root).state, ["graph", md5_of(json.dumps(texts).encode())])
    if (nodes := memo.read()) is None:
        nodes = _as_dvc_reads_it(root)
        if "vars:" not in texts[0]:  # which may name other files
            memo.write(nodes, Validity())
    return {name: Node(*node) for name, node in nodes.items()}


def made_before(name: str, nodes: dict[str, Node]) -> set[str]:
    """The outputs of all the stages that DVC runs before this one."""
    found: set[str] = set()
    pending = [name] if name in nodes else []
    while pending:
        deps = nodes[pending.pop()].deps
        for other, node in nodes.items():
            if not found.issuperset(node.outs) and any(overlap(dep, out) for dep in deps for out in node.outs):
                found.update(node.outs)
                pending.append(other)
    return found


def _as_dvc_reads_it(root: Path) -> dict[str, Any]:
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    try:
        with Repo(str(root)) as repo:
            stages = list(repo.stage.load_all(str(root / "dvc.yaml")))
    except DvcException as error:
        raise UserError(f"DVC cannot read {root / 'dvc.yaml'}: {error}") from None

    def paths(entries: list[Any]) -> list[str]:
        return [os.path.abspath(entry.fs_path) for entry in entries if entry.protocol == "local"]

    return {stage.name: [is_ours(stage.cmd), paths(stage.deps), paths(stage.outs)] for stage in stages}


def _params(home: Home) -> Overrides:
    """A key of params.yaml that dvc.yaml refers to is the user's. Any other unknown key is a typo."""
    entries = load_stages(home.root / "dvc.yaml") if home.conf else {}
    names = re.findall(r"\$\{\s*([^\s.\[}]+)", json.dumps(entries, ensure_ascii=False, default=str))
    for entry in entries.values():
        for listed in entry.get("do", entry).get("params") or []:
            names += (listed.get("params.yaml") or []) if isinstance(listed, dict) else [listed]
    return from_params(home.params, {str(name).partition(".")[0] for name in names})


def _text(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.exists() else ""
