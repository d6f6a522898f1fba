"""Golden outputs of each kind of model, as the model and as the reference. The weights come from NumPy's generator."""

import shutil
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import stages
from stages.models.engines import llama_library
from stages.tensors.statistics import ARRAYS, Importance
from tests.models.vllm_server import Server
from tests.projects import edit_json
from tests.scoring.ggufs import convert, write_llama

# The last bits of these depend on the CPU and on the build.
TOLERANCES = {"bfloat16": 2e-2, "llama_cpp": 2e-3, "llama_server": 2e-3}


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
        "by layer": ("llama", {"max_memory": "300kB"}),
        "adapter": ("adapter", {}),
        "unpacked GGUF": ("Q8_0.gguf", {"engine": "transformers"}),
        "module": (module, {}),
        "function": (lambda ids: module(torch.from_numpy(ids)).logits, {}),
    }
    if llama_library():
        found["llama_cpp"] = ("F32.gguf", {"engine": "llama_cpp"})
    if shutil.which("llama-server"):
        found["llama_server"] = ("F32.gguf", {"engine": "llama_server"})
    if find_spec("mlx_lm"):
        import_module("mlx_lm").convert("llama", "mlx", quantize=True, q_group_size=32)
        found["mlx"] = ("mlx", {})
    return found


def kind_outputs(dataset):
    outputs = {}
    for kind, (model, settings) in kinds().items():
        outputs[f"score: {kind}"] = _outputs(kind, model, dataset, reference="other", **settings)
        outputs[f"reference: {kind}"] = _outputs(kind, "other", dataset, reference=model, **settings)
    with Server("llama") as server:
        outputs["score: served"] = _outputs("served", server.url, dataset, reference="other")
    edit_json("llama/tokenizer_config.json", chat_template="{{ messages[0].content }}:")
    ids = stages.perplexity("llama", dataset=["abc", "a b c d e f"], replies="sampled", reply_tokens=6).array("targets")
    outputs["replies"] = {"exact": repr(ids.tolist()), "sums": []}
    rows = [{"context": "abc de" * count, "choices": ["f", "g hij", "a b"], "label": 0} for count in (1, 2, 3)]
    nll = stages.perplexity("llama", dataset=rows, protocol="choices").nll
    outputs["score: choices"] = {"exact": repr(len(nll)), "sums": _sums([nll])}
    frame = stages.sensitivity("Q8_0.gguf", "llama", dataset, reference="llama", seqlen=32, limit=2)
    columns = [frame[name].dropna().to_numpy() for name in ("kl", "kl_high", "kl_measured")]
    outputs["estimate"] = {"exact": repr(sorted(frame["tensor"])), "sums": _sums(columns), "tolerance": 2e-2}
    folder = stages.build("importance", model="llama", dataset=dataset, nsamples=3, seqlen=32, device="cpu")
    matrices = Importance.load(folder).matrices
    arrays = [np.concatenate([getattr(one, name).ravel() for one in matrices.values()]) for name in ARRAYS]
    outputs["importance"] = {"exact": repr(list(matrices)), "sums": _sums(arrays), "tolerance": 1e-3}
    return outputs


def _sums(arrays):
    return [float(f"{(array * (1 + np.arange(len(array)) % 7)).sum():.7g}") for array in arrays]


def _outputs(kind, model, dataset, **settings):
    result = stages.perplexity(
        model, "llama", dataset, protocol="sliding", seqlen=32, limit=12, device="cpu", **settings
    )
    paths = [result.folder / f"{name}.npy" for name in ("nll", "reference_nll", "kl")]
    arrays = [np.load(path) for path in paths if path.exists()]
    return {
        "exact": repr([result.tokens_scored, result.size_bytes, result.reference_size_bytes]),
        "sums": _sums(arrays),
        "tolerance": TOLERANCES.get(kind, 2e-5),
    }
