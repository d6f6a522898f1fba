"""A peft adapter, such as a LoRA or a learned prompt, on its base model."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stages.external import External, Pins
from stages.messages import LoadError
from stages.models.checkpoint import Checkpoint
from stages.models.context import Context
from stages.models.loading import Loaded, check_peft_is_installed, explained, refuse_unused
from stages.models.model import WEIGHTS_HASH, Hardware
from stages.run_options import ResolvedOptions, RunOptions
from stages.scoring.session import Job


@dataclass(frozen=True, kw_only=True)
class Adapter(Checkpoint):
    """`name` and `commit` are the adapter's. Its scores depend on its base too, so both are in its key."""

    base: Checkpoint

    @property
    def context(self) -> int | None:
        return self.base.context and self.base.context - self._virtual_tokens

    def token_config(self) -> dict[str, Any]:
        return self.base.token_config()

    def weights(self, pins: Pins) -> External:
        own, base = super().weights(pins), self.base.weights(pins)
        return External(self, {"adapter": own.key, "base": base.key}, own.files | base.files, WEIGHTS_HASH)

    def local_files(self) -> list[Path]:
        return super().local_files() + self.base.local_files()

    def tokenizer_files(self, pins: Pins) -> External:
        if self.description["adapter"]["has_tokenizer"]:
            return super().tokenizer_files(pins)
        return self.base.tokenizer_files(pins)

    def resolve(self, asked: RunOptions, hardware: Hardware, pins: Pins) -> ResolvedOptions:
        return self.base.resolve(asked, hardware, pins)

    def fetch(self) -> None:
        super().fetch()
        self.base.fetch()

    def limits(self, job: Job) -> Context:
        check_peft_is_installed(self.name)
        return self.base.limits(job).less(self._virtual_tokens)

    def load(self, job: Job) -> Loaded:
        base = self.base.load(job)
        with explained(self.name):
            from peft import PeftModel, load_peft_weights

            weights = load_peft_weights(self.name, device="cpu", revision=self.commit)
            _fit_vocabulary(base.module, weights)
            model = PeftModel.from_pretrained(base.module, self.name, revision=self.commit)
            # Only this second call says which of the adapter's tensors found a place.
            report = model.load_adapter(self.name, model.active_adapter, revision=self.commit)
        advice = f"Check that {self.base.name} is the base that it was trained on, and its adapter_config.json."
        refuse_unused(self.name, report.unexpected_keys, advice)
        if missing := sorted(report.missing_keys):
            raise LoadError(f"{self.name} lacks {len(missing)} of its weights, such as {missing[0]}. {advice}")
        if self.base.description.get("quantizer") and base.size_bytes:
            return replace(base, module=model, size_bytes=base.size_bytes + sum(one.nbytes for one in weights.values()))
        return replace(base, module=model).measured(self.base.stored_tensors(), is_quantized=False)

    @property
    def _virtual_tokens(self) -> int:
        """The length of a learned prompt, which takes up part of the context."""
        return self.description["adapter"]["virtual_tokens"]


def _fit_vocabulary(base: Any, weights: dict[str, Any]) -> None:
    """An adapter that was trained with added tokens holds a whole table of embeddings, longer than its base's."""
    embedding = base.get_input_embeddings()
    name = next(name for name, layer in base.named_modules() if layer is embedding)
    for key, table in weights.items():
        if key.endswith((f"{name}.weight", f"{name}.base_layer.weight")) and len(table) != embedding.num_embeddings:
            base.resize_token_embeddings(len(table))
            return
