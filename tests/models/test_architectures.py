"""Under engine=transformers, each setting of a GGUF file is applied as in llama.cpp, or the file is refused."""

import shutil

import numpy as np
import pytest

from stages import UserError
from tests.models.architectures import ARCHITECTURES, write_architecture
from tests.models.plain import evaluate

pytestmark = [pytest.mark.newest, pytest.mark.filterwarnings("ignore::stages.messages.DataWarning")]
UNREAD = ("gpt-oss", "falcon grouped")  # transformers does not load their tensors rightly


@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server on the PATH")
@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name not in UNREAD])
def test_the_losses_are_those_of_llama_cpp(name):
    path = write_architecture(name, "model.gguf", "llama")
    expected = evaluate(path, "llama", engine="llama_server", kv_cache="f32", limit=3).nll
    errors = abs(evaluate(path, "llama", engine="transformers", limit=3).nll - expected)
    assert np.percentile(errors, 95) < 0.01  # rounding may send a token or two to another expert


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("llama", {"attention.scale": 0.5}),
        ("llama", {"final_logit_softcapping": 3.0}),
        ("llama", {"a_key_of_next_year": 1}),
        ("llama", {"rope.dimension_count": 16}),
        ("qwen2", {"rope.scaling.yarn_log_multiplier": 0.1}),
        ("mamba", {"ssm.dt_b_c_rms": True}),
    ],
)
def test_a_setting_that_transformers_cannot_apply_is_refused(name, setting):
    with pytest.raises(UserError, match="which transformers cannot apply"):
        evaluate(write_architecture(name, "model.gguf", "llama", **setting), "llama", engine="transformers")


@pytest.mark.parametrize("name", UNREAD)
def test_an_architecture_that_transformers_misreads_is_refused(name):
    with pytest.raises(UserError, match="Use llama.cpp"):
        evaluate(write_architecture(name, "model.gguf", "llama"), "llama", engine="transformers")
