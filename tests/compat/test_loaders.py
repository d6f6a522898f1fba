"""`get_loaders` and `get_dataset` beside the originals, which are run on the same slices."""

import hashlib
import inspect
import json
import random

import numpy as np
import pytest
import torch

import stages
from stages.compat import aqlm, gptq, gptq_triton
from stages.messages import UserError
from stages.tokens import loading
from stages.util.libraries import has_slow_tokenizers
from tests.compat import originals

pytestmark = pytest.mark.filterwarnings("ignore::stages.messages.DataWarning")

GPT2 = "openai-community/gpt2"
MISTRAL = "shared/tokenizers/mistral-7b-v0.1"


@pytest.fixture
def original(shared, data):
    return lambda name: originals.load(shared, name, data)


def outcome(function, *arguments, **options):
    """A result as plain data, and the next number of each global generator."""

    def plain(value):
        if torch.is_tensor(value):
            return value.dtype, value.tolist()
        return type(value), [plain(part) for part in (value.values() if hasattr(value, "values") else value)]

    aqlm.set_seed(99)
    return plain(function(*arguments, **options)), random.random(), np.random.random(), torch.rand(1).item()


@pytest.mark.parametrize(
    "model",
    [GPT2, "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M", pytest.param(MISTRAL, marks=pytest.mark.newest)],
)
def test_the_expected_ids_of_the_whole_corpora(shared, corpora, model):
    rows = [row for row in json.loads((shared / "expected/tokens.json").read_text()) if row["model"] == model]
    assert len(rows) == 5
    for row in rows:
        path = str(shared.parent / model) if model == MISTRAL else model
        result = stages.get_loaders(row["name"], eval_mode=row["eval_mode"], model_path=path)
        ids = (result if row["eval_mode"] else torch.cat([inputs for inputs, _ in result])).numpy()
        found = list(ids.shape), ids[0, :6].tolist(), hashlib.sha256(ids.astype("<i8").tobytes()).hexdigest()[:16]
        assert found == (row["shape"], row["head"], row["sha256_16"]), row


@pytest.mark.parametrize("eval_mode", [False, True])
@pytest.mark.parametrize("name", ["wikitext2", "ptb", "ptb_new", "c4", "c4_new"])
def test_each_loader_equals_aqlms(original, gpt2, name, eval_mode):
    theirs, ours = (getattr(module, f"get_{name}") for module in (original("aqlm_datautils"), aqlm))
    assert outcome(ours, 6, 100, gpt2, eval_mode) == outcome(theirs, 6, 100, gpt2, eval_mode)


@pytest.mark.parametrize(
    ("name", "seqlen", "eval_mode"), [("C4", 2048, False), ("c4", 90, True), ("Pajama", 900, False)]
)
def test_get_loaders_equals_aqlms_with_a_bos(original, shared, name, seqlen, eval_mode):
    arguments = name, 8, 5, seqlen, eval_mode, str(shared.parent / MISTRAL)
    assert outcome(aqlm.get_loaders, *arguments) == outcome(original("aqlm_datautils").get_loaders, *arguments)


@pytest.mark.parametrize("name", ["wikitext-2", "ptb", "ptb-new", "c4"])
def test_get_dataset_equals_gptq_tritons(original, gpt2, name):
    theirs = original("gptq_triton_datautils").get_dataset
    assert outcome(stages.get_dataset, name, gpt2, 6, 3, 200) == outcome(theirs, name, gpt2, 6, 3, 200)


@pytest.mark.parametrize("name", ["get_wikitext2", "get_ptb"])
def test_any_text_joins_the_rows(original, gpt2, name):
    theirs, ours = (getattr(module, name) for module in (original("gptq_triton_datautils"), gptq_triton))
    assert outcome(ours, 6, 3, 50, gpt2, " ${x}: ") == outcome(theirs, 6, 3, 50, gpt2, " ${x}: ")


@pytest.mark.parametrize("name", ["wikitext2", "ptb-new", "c4", "c4-new"])
def test_gptq_gives_both_modes_at_once(data, gpt2, name):
    trainloader, testenc = gptq.get_loaders(name, 4, 7, 64, gpt2)
    train, test = (aqlm.get_loaders(name.replace("-", "_"), 4, 7, 64, mode, gpt2) for mode in (False, True))
    assert outcome(lambda: [trainloader, testenc.input_ids]) == outcome(lambda: [train, test])


@pytest.mark.parametrize(
    ("module", "name"), [(aqlm, "aqlm_datautils"), (gptq_triton, "gptq_triton_datautils")], ids=["aqlm", "gptq_triton"]
)
def test_signatures_are_the_originals(shared, module, name):
    assert originals.signature_faults(originals.load(shared, name), module) == []


def test_results_are_the_callers_to_change(data, gpt2):
    for eval_mode in (False, True):
        before = outcome(aqlm.get_loaders, "ptb", 3, 0, 16, eval_mode, gpt2)
        result = aqlm.get_loaders("ptb", 3, 0, 16, eval_mode, gpt2)
        (result if eval_mode else result[0][0]).fill_(-1)
        assert outcome(aqlm.get_loaders, "ptb", 3, 0, 16, eval_mode, gpt2) == before


def test_no_seed_gives_new_samples(data, gpt2):
    first, second = (outcome(aqlm.get_loaders, "ptb", 8, None, 16, model_path=gpt2) for _ in range(2))
    assert all(one != other for one, other in zip(first, second, strict=True))


def test_pajama_leaves_the_tokenizer_alone(data, gpt2):
    assert [sample.shape for sample in aqlm.get_red_pajama(2, 32, gpt2)] == [(1, 32)] * 2
    assert (gpt2.bos_token_id, gpt2.eos_token_id) == (50256, 50256)


def test_none_and_saved_tensors_need_no_model(tmp_path):
    torch.save([torch.full((1, 4), index) for index in range(5)], tmp_path / "saved.pt")
    assert aqlm.get_loaders("None") is None
    assert torch.cat(aqlm.get_loaders(str(tmp_path / "saved.pt"), nsamples=2)).tolist() == [[0] * 4, [1] * 4]


@pytest.mark.parametrize("content", [[inspect.Signature()], {"input_ids": torch.ones(1)}, b"", b"plain text", b"hello"])
def test_a_file_of_anything_else_is_refused(tmp_path, content):
    path = tmp_path / "saved.pt"
    path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
    with pytest.raises(UserError, match="saved.pt"):
        aqlm.get_loaders(str(path))


def test_remote_code_runs_only_on_request(data, gpt2, monkeypatch):
    asked = []
    monkeypatch.setattr(loading, "load_tokenizer", lambda name, **options: asked.append(options) or gpt2)
    assert aqlm.tokenizer_argument("me/mine", False) == "me/mine"
    assert len(aqlm.get_loaders("ptb", 2, seqlen=8, model_path="me/mine", trust_remote_code=True)) == 2
    assert asked == [{"trust_remote_code": True} | ({"use_fast": False} if has_slow_tokenizers() else {})]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda tokenizer: aqlm.get_loaders("wikitext3", model_path=tokenizer), "wikitext2, ptb"),
        (lambda tokenizer: aqlm.get_loaders("ptb"), "hub id"),
        (lambda tokenizer: aqlm.get_loaders("pajama", eval_mode=True, model_path=tokenizer), "only a train split"),
        (lambda tokenizer: aqlm.get_loaders("c4", seqlen=131072, model_path=tokenizer), r"131072.*longest has \d+"),
        (lambda tokenizer: gptq.get_loaders("pajama", model=tokenizer), "c4-new"),
        (lambda tokenizer: gptq_triton.get_dataset("wikitext2", tokenizer, 1, 0, 8), "wikitext-2"),
    ],
)
def test_mistakes_are_named(data, gpt2, call, cause):
    with pytest.raises(UserError, match=cause):
        call(gpt2)
