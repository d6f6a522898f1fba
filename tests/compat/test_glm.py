import itertools
import random

import numpy as np
import pytest
from transformers import AutoTokenizer

from stages.compat import glm
from stages.compat.glm import Infilling
from stages.corpus.detokenizers import DETOKENIZERS
from stages.messages import UserError
from tests.compat import originals
from tests.compat.plain_glm import IDS, Letters, arguments, lambada_item, lm_items

FLAGS = ("block_lm", "unidirectional", "task_mask")
MODES = [dict(zip(FLAGS, values, strict=True)) for values in itertools.product([False, True], repeat=3)]
MODES += [{"block_lm": True, flag: True} for flag in ("sentinel_token", "no_block_position", "masked_lm")]


def listed(item):
    assert all(column.dtype == np.int64 for column in item.values())
    return {name: column.tolist() for name, column in item.items()}


def numbers(text):
    return [int(word) for word in text.split()]


@pytest.mark.parametrize(
    ("mode", "index", "text", "target", "loss_mask", "sep"),
    [
        ("", 0, "1 2 3 4 5", None, "1 1 1 1 1", None),
        ("", 1, "3 4 5 6 7", None, "0 0 0 1 1", None),
        ("", 2, "5 6 7 8 0", None, "0 0 0 1 0", None),
        ("block_lm", 0, "101 1 103 105 2 3 4", "0 0 0 2 3 4 5", "0 0 0 1 1 1 1", 3),
        ("block_lm", 1, "101 3 4 5 103 105 6", "0 0 0 0 0 6 7", "0 0 0 0 0 1 1", 5),
        ("block_lm", 2, "101 5 6 7 103 105 100", "0 0 0 0 0 8 0", "0 0 0 0 0 1 0", 5),
        ("block_lm unidirectional", 1, "101 3 103 105 4 5 6", "0 0 0 4 5 6 7", "0 0 0 0 0 1 1", 3),
        ("block_lm unidirectional", 2, "101 5 103 105 6 7 100", "0 0 0 6 7 8 0", "0 0 0 0 0 1 0", 3),
    ],
)
def test_items_that_glm_itself_gave(mode, index, text, target, loss_mask, sep):
    dataset = glm.LMDataset(arguments(**dict.fromkeys(mode.split(), True)), [list(range(1, 9))], Letters(), 8, 8)
    item = listed(dataset[index])
    assert len(dataset) == 3
    assert (item["text"], item["loss_mask"]) == (numbers(text), numbers(loss_mask))
    assert (item.get("target"), item.get("attention_mask")) == (target and numbers(target), sep)


def test_layouts_that_glm_itself_gave():
    infilling = Infilling(cls=101, mask=103, sop=105, eos=100)
    assert listed(infilling.item([1, 2, 103], [3, 4, 5], 10, eos=True)) == {
        "text": numbers("101 1 2 103 100 105 3 4 100 100"),
        "target": numbers("0 0 0 0 0 3 4 5 0 0"),
        "attention_mask": 5,
        "loss_mask": numbers("0 0 0 0 0 1 1 1 0 0"),
        "position_id": [numbers("0 1 2 3 4 3 3 3 0 0"), numbers("0 0 0 0 0 1 2 3 0 0")],
    }
    empty = listed(infilling.item([1, 103], [], 6, eos=False))
    assert (empty["text"], empty["target"], empty["loss_mask"]) == (numbers("101 1 103 105 100 100"), [0] * 5, [0] * 5)


@pytest.mark.parametrize("mode", MODES)
def test_windows_of_random_documents(mode):
    rng = random.Random(0)
    for _ in range(100):
        documents = [rng.choices(range(95, 110), k=rng.randrange(25)) for _ in range(rng.randrange(4))]
        args = arguments(seq_length=rng.randint(2, 12), overlapping_eval=rng.choice([None, *range(14)]), **mode)
        assert list(map(listed, glm.LMDataset(args, documents, Letters(), 0, 0))) == list(lm_items(args, documents))


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("mode", MODES)
def test_random_passages_with_truncation(tmp_path, mode, strict):
    texts = [text for text in originals.random_texts(random.Random(0), 30) if text.strip()]
    originals.write_rows(tmp_path / "passages", texts)
    for length in (3, 8, 9, 20, 41, 200):
        args = arguments(seq_length=length, valid_data=[tmp_path / "passages"], **mode)
        dataset = glm.LambadaDataset(args, Letters(), strict)
        for index, text in enumerate(texts):
            try:
                expected = lambada_item(args, lambda text: Letters().EncodeAsIds(text).tokenization, text, strict)
            except ValueError:
                with pytest.raises(UserError, match="seq_length"):
                    dataset[index]
            else:
                assert listed(dataset[index]) == expected


def test_real_lambada_with_a_hugging_face_tokenizer(corpora, gpt2):
    path = corpora / "lambada/lambada_test.jsonl"
    args = arguments(seq_length=96, block_lm=True, task_mask=True, valid_data=[path])
    dataset, texts = glm.build_lambada_dataset(glm.GLMTokenizer(gpt2, **IDS), args), originals.json_rows(path)
    assert len(dataset) == 5153
    assert dataset.get_tokens(texts[1]) == (dataset.tokens[1], dataset.labels[1])
    for index in range(0, 5153, 5):
        assert listed(dataset[index]) == lambada_item(args, gpt2.encode, texts[index], True)


def test_real_wikitext(corpora, gpt2):
    path = corpora / "wikitext-2/wiki.test.tokens"
    args = arguments(seq_length=1024, overlapping_eval=256, block_lm=True, valid_data=[path])
    dataset = glm.build_wikitext103_dataset(glm.GLMTokenizer(gpt2, **IDS), args)
    ids = gpt2.encode(DETOKENIZERS["wikitext"](path.read_text()))
    assert (dataset.num_original_tokens, dataset.num_tokenized_tokens) == (245_566, len(ids))
    for index, expected in itertools.islice(enumerate(lm_items(args, [ids])), 40):
        assert listed(dataset[index]) == expected
    assert dataset.documents == [ids]


def test_a_document_per_line_however_the_file_was_saved(tmp_path, gpt2):
    (tmp_path / "text").write_bytes("\ufeff a b \r\n\r\nnaïve  c".encode())
    dataset = glm.build_lm_dataset(gpt2, arguments(valid_data=[tmp_path / "text"]))
    assert dataset.documents == [gpt2.encode("a b"), [], gpt2.encode("naïve  c")]
    assert (dataset.num_original_tokens, dataset.num_tokenized_tokens) == (6, sum(map(len, dataset.documents)))


def test_special_tokens_by_name_and_none_added():
    bert = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    tokenizer = glm.GLMTokenizer(bert, sop="[unused0]", eos="[SEP]")
    assert [tokenizer.get_command(name).Id for name in ("ENC", "MASK", "sop", "eos", "pad")] == [101, 103, 1, 102, 0]
    assert tokenizer.EncodeAsIds("a b").tokenization == [1037, 1038]
    with pytest.raises(UserError, match=r"GLMTokenizer\(tokenizer, sop="):
        glm.LMDataset(arguments(block_lm=True), [], bert, 0, 0)
    with pytest.raises(UserError, match="no command SOP"):
        glm.GLMTokenizer(bert, SOP=1)


@pytest.mark.parametrize("line", ["{oops", '{"body": "a b"}', '{"text": null}', '{"text": " "}', "[1]"])
def test_a_broken_passage_names_its_line(tmp_path, line):
    (tmp_path / "a.jsonl").write_text('{"text": "a b"}\n\n' + line)
    with pytest.raises(UserError, match=r"a\.jsonl, line 3"):
        glm.build_lambada_dataset(Letters(), arguments(valid_data=[tmp_path / "a.jsonl"]))
