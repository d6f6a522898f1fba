"""Golden outputs of each kind of model, as the model and as the reference. The weights come from NumPy's generator."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import stages
from tests.scoring.ggufs import convert, write_llama

# The last bits of these depend on the CPU and on the build.
TOLERANCES = {"bfloat16": 2e-2, "llama_cpp": 2e-3}


def seeded(model, seed):
    rng = np.random.default_rng(seed)
    for _, weight in sorted(model.named_parameters()):
        if weight.requires_grad:
            weight.data = torch.from_numpy(rng.normal(weight.ndim == 1, 0.2, weight.shape)).float()
    return model


def kinds():
    """Each kind's model and settings. Its files are written into the working directory."""
    import peft

    for seed, name in enumerate(("llama", "other")):
        seeded(AutoModelForCausalLM.from_pretrained(write_llama(Path(name))), seed).save_pretrained(name)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM")
    seeded(peft.get_peft_model(AutoModelForCausalLM.from_pretrained("llama"), lora), 2).save_pretrained("adapter")
    convert("llama", "Q8_0.gguf", "Q8_0")
    convert("llama", "F32.gguf")
    module = AutoModelForCausalLM.from_pretrained("llama")
    found = {
        "checkpoint": ("llama", {}),
        "bfloat16": ("llama", {"dtype": "bfloat16"}),
        "adapter": ("adapter", {}),
        "unpacked GGUF": ("Q8_0.gguf", {"engine": "transformers"}),
        "module": (module, {}),
        "function": (lambda ids: module(torch.from_numpy(ids)).logits, {}),
    }
    return found | ({"llama_cpp": ("F32.gguf", {"engine": "llama_cpp"})} if find_spec("llama_cpp") else {})


def kind_outputs(dataset):
    outputs = {}
    for kind, (model, settings) in kinds().items():
        for stage, scored, reference in (("score", model, "other"), ("reference", "other", model)):
            settings |= {"reference": reference, "protocol": "sliding", "seqlen": 32, "limit": 12, "device": "cpu"}
            result = stages.perplexity(scored, "llama", dataset, **settings)
            arrays = [np.load(result.folder / f"{name}.npy") for name in ("nll", "reference_nll", "kl")]
            outputs[f"{stage}: {kind}"] = {
                "exact": repr([result.tokens_scored, result.size_bytes, result.reference_size_bytes]),
                "sums": [float(f"{(array * (1 + np.arange(len(array)) % 7)).sum():.7g}") for array in arrays],
                "tolerance": TOLERANCES.get(kind, 2e-5),
            }
    return outputs
