"""transformers 5 rebuilds some tokenizers without a step of their tokenizer.json. By name, they get it back."""

import json

import numpy as np
import pytest
from tokenizers import Tokenizer, pre_tokenizers
from transformers import AutoTokenizer

import stages
from stages.compat import loader_data
from stages.tokens.loading import restore_dropped_steps
from tests.projects import edit_json
from tests.tokens.toys import sentencepiece

pytestmark = [pytest.mark.newest, pytest.mark.usefixtures("work")]
NAME, TEXT = "HuggingFaceTB/SmolLM2-135M", "x =   12\n\n  3 + 45"


def ids_of(tokenizer, **settings):
    folder = stages.build("tokenize", dataset=[TEXT], model=tokenizer, role="train", **settings)
    return np.load(folder / "data/values.npy").tolist()


def test_smollm2_splits_digits_by_name_but_objects_and_drop_in_loaders_keep_their_ids():
    rebuilt = AutoTokenizer.from_pretrained(NAME)
    own, kept = Tokenizer.from_pretrained(NAME).encode(TEXT).ids, rebuilt(TEXT).input_ids
    assert ids_of(NAME) == own != kept
    assert ids_of(rebuilt) == ids_of(NAME, rebuilt_tokenizer=True) == loader_data.tokens([TEXT], NAME).values.tolist()
    assert ids_of(rebuilt) == kept


def test_a_step_that_is_only_written_otherwise_is_left_as_transformers_builds_it(tmp_path):
    sentencepiece(legacy=True).save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text("{}")
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    restore_dropped_steps(tokenizer, json.loads((tmp_path / "tokenizer.json").read_text()))
    assert isinstance(tokenizer.backend_tokenizer.pre_tokenizer, pre_tokenizers.Metaspace)
