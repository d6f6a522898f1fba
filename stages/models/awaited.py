"""Stands in for a model that a stage of the user's has yet to make, so that the steps around it can be planned."""

from dataclasses import asdict, dataclass

from stages.messages import UserError
from stages.models.engines import installed_engines
from stages.models.model import Hardware, Model
from stages.scoring.run_options import ResolvedOptions, RunOptions
from stages.scoring.session import Job, Session
from stages.util.external import External, Pins
from stages.util.files import digest_of
from stages.util.libraries import library_version


@dataclass(frozen=True)
class AwaitedModel(Model):
    name: str  # its path from the project's folder. DVC hashes the weights, since the stage lists this path

    is_awaited = True

    @property
    def context(self) -> None:
        return None

    def weights(self, pins: Pins) -> External:
        return External(self, {"awaited": self.name}, awaited=self.name)

    def unread_keys(self, options: ResolvedOptions) -> dict[str, str]:
        return {}

    def resolve(self, asked: RunOptions, hardware: Hardware, pins: Pins) -> ResolvedOptions:
        """The options as they were asked for, and all else that will decide how they are resolved."""
        engines = installed_engines() if self.name.endswith(".gguf") else library_version("mlx-lm")
        return ResolvedOptions(**asdict(asked), engine_build=digest_of([hardware.is_gpu, engines])[:12])

    def can_sample(self, options: ResolvedOptions) -> bool:
        return True

    def start(self, job: Job) -> Session:
        raise UserError(f"{self.name} has not been made yet. Run `dvc repro`.")
