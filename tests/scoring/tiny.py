"""Tiny random models, stubs, and the plain computations that the scorer must equal."""

import numpy as np
import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

from stages.models.checkpoint import Checkpoint
from stages.models.folder import describe_folder
from stages.models.memory import MemoryModel
from stages.models.model import Model
from stages.scoring.run_options import ResolvedOptions
from stages.scoring.scorer import score, write_reference
from stages.scoring.session import Job
from stages.util.executor import Executor
from stages.util.ragged import Ragged
from stages.windows.plan import Plan

VOCABULARY, SEQLEN = 300, 32
IDS = Ragged.of([np.random.default_rng(0).integers(3, VOCABULARY, 200)], np.uint16)
# Uneven windows, in no order of length, with and without context and a prefix.
PLAN = Plan.of(
    [0, 20, 50, 60, 100, 130, 170], [9, 32, 2, 31, 17, 1, 30], [1, 16, 1, 0, 16, 0, 1], [-1, -1, -1, 1, -1, 2, -1]
)

_DECODER = {"intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
FAMILIES = {
    "gpt2": {"n_head": 4},
    "llama": _DECODER,
    "qwen2": _DECODER,
    "qwen3": _DECODER | {"head_dim": 8},
    "gemma2": _DECODER | {"head_dim": 8, "final_logit_softcapping": 2.0, "sliding_window": 8},
    "cohere": _DECODER | {"logit_scale": 0.3},
    "granite": _DECODER | {"logits_scaling": 3.0},
    "mixtral": _DECODER | {"num_local_experts": 4},
    "phi": _DECODER,
    "opt": {"ffn_dim": 48, "num_attention_heads": 4, "word_embed_proj_dim": 16, "init_std": 0.2},
    "gpt_neox": {"intermediate_size": 48, "num_attention_heads": 4},
    "mamba": {"state_size": 4},
}


def tiny(family="llama", seed=0, **changes):
    if family not in CONFIG_MAPPING:
        pytest.skip(f"needs a transformers that has {family}")
    settings = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
    settings |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    settings |= {} if family == "mamba" else {"max_position_embeddings": 64}
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        config = AutoConfig.for_model(family, **settings | FAMILIES.get(family, {}) | changes)
        eager = {"attn_implementation": "eager"} if getattr(config, "attn_logit_softcapping", None) else {}
        return AutoModelForCausalLM.from_config(config, **eager).eval()


class Stub(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, ids):
        return self.function(ids)


def checkpoint(folder, kind=Checkpoint):
    return kind(str(folder), None, describe_folder(folder))


def job(ids=IDS, plan=PLAN, seqlen=SEQLEN, vocab_size=VOCABULARY, dtype="float32", logits="float32", **settings):
    return Job(ids, plan, seqlen, vocab_size, ResolvedOptions(dtype=dtype, logits=logits), **settings)


def as_model(model):
    return model if isinstance(model, Model) else MemoryModel(model)


def run(model, ids=IDS, plan=PLAN, executor=None, **settings):
    return score(as_model(model), job(ids, plan, **settings), executor or Executor())


def save_reference(model, folder, executor=None, **settings):
    write_reference(as_model(model), job(**settings), executor or Executor(), folder)
    return folder


@torch.no_grad()
def plain_logits(model, plan=PLAN):
    """The model's own logits at the scored positions, one whole window at a time, in float64, and the targets."""
    logits, targets = [], []
    for index, scored in enumerate(plan.scored):
        window = torch.from_numpy(plan.window(IDS.values, index))
        output = model(window[None, :-1].to(getattr(model, "device", "cpu")))
        logits.append(getattr(output, "logits", output)[0, -scored:].double().cpu())
        targets.append(window[-scored:])
    return torch.cat(logits), torch.cat(targets)


def plain_nll(model, plan=PLAN):
    return torch.nn.functional.cross_entropy(*plain_logits(model, plan), reduction="none").numpy()


def how_it_ran(scores):
    return scores.facts["dtype"], scores.facts["device"], scores.facts["fused"]
