"""The engine for a peft adapter, such as a LoRA or a learned prompt, on its base model."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from stages.messages import UserError
from stages.scoring.checkpoint import Checkpoint, explained
from stages.scoring.context import Context
from stages.scoring.loaded_weights import refuse_unused


@dataclass(frozen=True, kw_only=True)
class Adapted(Checkpoint):
    """`name` and `revision` are the adapter's."""

    base: Checkpoint
    virtual_tokens: int = 0  # of a learned prompt, which take up part of the context

    def config(self) -> Any:
        check_peft_is_installed(self.name)
        return self.base.config()

    def context(self) -> Context:
        return super().context().less(self.virtual_tokens)

    def load(self) -> Any:
        base = self.base.load()
        with explained(self.name):
            from peft import PeftModel, load_peft_weights

            _fit_vocabulary(base, load_peft_weights(self.name, device="cpu", revision=self.revision))
            model = PeftModel.from_pretrained(base, self.name, revision=self.revision)
            # Only this second call says which of the adapter's tensors found a place.
            report = model.load_adapter(self.name, model.active_adapter, revision=self.revision)
        advice = f"Check that {self.base.name} is the base that it was trained on, and its adapter_config.json."
        refuse_unused(self.name, report.unexpected_keys, advice)
        if missing := sorted(report.missing_keys):
            raise UserError(f"{self.name} lacks {len(missing)} of its weights, such as {missing[0]}. {advice}")
        model.loading_notes = base.loading_notes
        return model


def check_peft_is_installed(name: str) -> None:
    if find_spec("peft") is None:
        raise UserError(f"{name} holds an adapter, which needs peft: install lmstages with its `adapters` extra.")


def _fit_vocabulary(base: Any, weights: dict[str, Any]) -> None:
    """An adapter that was trained with added tokens holds a whole table of embeddings, longer than its base's."""
    embedding = base.get_input_embeddings()
    name = next(name for name, layer in base.named_modules() if layer is embedding)
    for key, table in weights.items():
        if key.endswith((f"{name}.weight", f"{name}.base_layer.weight")) and len(table) != embedding.num_embeddings:
            base.resize_token_embeddings(len(table))
            return
