"""A model that mlx-lm runs: its folder, its repository on the hub, or its module in the caller's memory."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from stages.messages import UserError
from stages.models import folder, hub
from stages.models.checkpoint import Checkpoint
from stages.models.context import context_of, token_config
from stages.models.loading import explained
from stages.models.model import LOADING, Hardware, Model, in_its_own_types, load_once
from stages.scoring.run_options import ResolvedOptions, RunOptions
from stages.scoring.session import Job, Session
from stages.util.external import External, Pins
from stages.util.files import read_json
from stages.util.libraries import library_version


@dataclass(frozen=True)
class MlxCheckpoint(Checkpoint):
    """A folder or hub id that mlx-lm runs. Its files and its tokenizer are laid out as in any checkpoint."""

    has_readable_weights = False

    def unread_keys(self, options: ResolvedOptions) -> dict[str, str]:
        return Model.unread_keys(self, options) | in_its_own_types("MLX")

    def resolve(self, asked: RunOptions, hardware: Hardware, pins: Pins) -> ResolvedOptions:
        if library_version("mlx-lm") is None:
            raise UserError(f"{self.name} is in MLX's format. Install lmstages with its `mlx` extra.")
        return _resolve(asked, hardware.device)

    def start(self, job: Job) -> Session:
        from stages.models.mlx_session import MlxSession

        path = hub.fetch_weights(self.name, self.commit) if self.commit else Path(self.name)
        context_of(read_json(path / "config.json")).check(job.seqlen)
        if stray := {file.name for file in path.glob("model*.safetensors")} - set(folder.weights_files(path)):
            raise UserError(f"mlx-lm would also load {min(stray)}, which {self.name} does not list. Delete it.")
        with LOADING:
            return MlxSession(load_once(self, job, lambda: self._load(path, job)), job)

    def _load(self, path: Path, job: Job) -> Any:
        if "model_file" in read_json(path / "config.json") and not job.options.trust_remote_code:
            raise UserError(f"{self.name} has code of its own. To let it run, set trust_remote_code=true.")
        with explained(self.name):
            from mlx_lm.utils import load_model

            return load_model(path, trust_remote_code=job.options.trust_remote_code)[0]


class MlxModule(Model):
    """A module that `mlx_lm.load` gave. It can change between calls, so it is run on every call."""

    in_memory = True
    is_function = True
    name = ""

    def __init__(self, module: Any) -> None:
        self._module, self._config = module, vars(getattr(module, "args", module))

    @property
    def label(self) -> str:
        return f"{self._config.get('model_type', 'model')} in MLX"

    @property
    def context(self) -> int | None:
        return context_of(self._config).tokens

    def token_config(self) -> dict[str, Any]:
        return token_config(self._config)

    def unread_keys(self, options: ResolvedOptions) -> dict[str, str]:
        return super().unread_keys(options) | in_its_own_types("MLX")

    def weights(self, pins: Pins) -> External:
        return External(self, None)

    def digest(self, pins: Pins) -> str:
        import mlx.core as mx
        from mlx.utils import tree_flatten

        digest = xxhash.xxh3_128()
        for name, weight in dict(tree_flatten(self._module.parameters())).items():  # type: ignore[arg-type]
            digest.update(name.encode())
            digest.update(np.array(weight.reshape(-1).view(mx.uint8)).data)
        return digest.hexdigest()[:12]

    def resolve(self, asked: RunOptions, hardware: Hardware, pins: Pins) -> ResolvedOptions:
        return _resolve(asked, hardware.device)

    def start(self, job: Job) -> Session:
        from stages.models.mlx_session import MlxSession

        context_of(self._config).check(job.seqlen)
        return MlxSession(self._module, job)


def is_mlx_module(model: Any) -> bool:
    return "mlx.nn" in sys.modules and isinstance(model, sys.modules["mlx.nn"].Module)


def _resolve(asked: RunOptions, device: str | None) -> ResolvedOptions:
    import mlx.core as mx

    on_gpu = device != "cpu" and mx.default_device() == mx.gpu
    if device not in (None, "auto", "cpu") and not (on_gpu and device in ("mps", "cuda")):
        raise UserError(f"MLX cannot use device={device} here. Leave it unset, or use cpu.")
    build = f"{library_version('mlx-lm')}+{'gpu' if on_gpu else 'cpu'}.mlx-{library_version('mlx')}"
    return ResolvedOptions(
        engine="mlx", engine_build=build, logits=asked.logits, trust_remote_code=asked.trust_remote_code
    )
