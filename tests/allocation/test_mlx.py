"""From samples to a folder with bits for each layer, through mlx-lm's own converter."""

import json
from pathlib import Path

import pytest

import stages
from stages import UserError
from tests.projects import write_tokenizer
from tests.tensors.families import family

mlx_lm = pytest.importorskip("mlx_lm")
pytestmark = [pytest.mark.usefixtures("work"), pytest.mark.filterwarnings("ignore::stages.messages.DataWarning")]
TEXT = {"dataset": {"path": "corpus"}, "seqlen": 32}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_an_allocated_folder_has_the_size_of_the_stock_one_and_is_better(name):
    model = family(name, hidden_size=128, intermediate_size=128, initializer_range=0.05, num_hidden_layers=3)
    model.model.layers[0].self_attn.v_proj.weight.data *= 4
    model.save_pretrained("original")
    write_tokenizer("original")
    frame = stages.allocate("mlx", reference="original", target_size="4bit", quantize="ours", nsamples=16, **TEXT)
    mlx_lm.convert("original", "stock", quantize=True)
    ours, stock = (stages.perplexity(one, reference="original", limit=16, **TEXT) for one in ("ours", "stock"))
    assert (
        ours.kl_divergence < 0.8 * stock.kl_divergence and 0.95 * stock.size_bytes < ours.size_bytes <= stock.size_bytes
    )
    settings = json.loads(Path("ours/config.json").read_text())["quantization"]
    assert len({settings[path]["bits"] for path in frame["tensor"] if path in settings}) > 1
    assert all(path.endswith(".gate") for path in frame["tensor"][frame["kl"].isna()])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reference": None}, "converts the checkpoint that `reference` names"),
        ({"target_size": "Q4_K_M"}, "one of the stock types 2bit, 3bit"),
        ({"weighting": False}, "would ignore weighting"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(UserError, match=message):
        stages.allocate("mlx", **{"reference": "llama", "target_size": "4bit"} | TEXT | settings)
