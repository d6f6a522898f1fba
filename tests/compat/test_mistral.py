import pickle
import random

import pytest
from datasets import Dataset, DatasetDict
from transformers import AutoTokenizer

import stages
from stages.compat import hub_ids, mistral
from stages.corpus.detokenizers import DETOKENIZERS
from stages.export.training import ChunkDataset
from stages.messages import UserError
from stages.windows.chunkers import buffered
from tests.compat import originals
from tests.windows import plain

pytestmark = pytest.mark.filterwarnings("ignore::stages.messages.DataWarning")


@pytest.fixture
def paths(tmp_path):
    return {"dataset": tmp_path / "dataset", "preprocessed": tmp_path / "preprocessed"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A folder of random documents, and its texts by split."""
    root, rng = tmp_path_factory.mktemp("corpus"), random.Random(0)
    texts = {"train": originals.random_texts(rng, 2300), "validation": originals.random_texts(rng, 40)}
    for split, rows in texts.items():
        originals.write_rows(root / f"{split}.jsonl", rows)
    return str(root), texts


def pairs(dataset):
    assert all(set(mask) == {1} for mask in dataset.to_dict()["attention_mask"])
    return list(zip(*dataset.select_columns(["input_ids", "labels"]).to_dict().values(), strict=True))


@pytest.mark.parametrize("dataset_id", ["wikitext", "Salesforce/wikitext"])
def test_real_wikitext(corpora, gpt2, paths, dataset_id):
    options = {"seq_len": 256, "stride": 192, "preprocessing_num_proc": 1, "ignore_train": True}
    splits = mistral.get_auto_dataset(gpt2, paths, dataset_id, "wikitext-2-raw-v1", **options)
    rows = map(DETOKENIZERS["wikitext"], originals.wikitext_rows(corpora / "wikitext-2-raw/wiki.test.raw"))
    assert isinstance(splits, DatasetDict) and sorted(splits) == ["test", "validation"]
    assert splits["test"].column_names == ["input_ids", "attention_mask", "labels"]
    assert pairs(splits["test"]) == plain.mistral_auto(gpt2(list(rows)).input_ids, 256, 192)


@pytest.mark.newest
def test_random_lengths_and_strides_share_one_set_of_paths(folder, mistral_tokenizer, paths):
    (root, texts), rng = folder, random.Random(1)
    documents = {split: mistral_tokenizer(rows).input_ids for split, rows in texts.items()}
    for seqlen, stride in [(16, 8), (24, 8), (9000, 9000), *((n, rng.randint(n // 4, n)) for n in (7, 50, 333))]:
        splits = mistral.get_auto_dataset(mistral_tokenizer, paths, root, None, 0.1, seqlen, 1, stride)
        for split in texts:
            assert pairs(splits[split]) == plain.mistral_auto(documents[split], seqlen, stride)


def test_rows_are_grouped_as_datasets_groups_them_among_processes(folder, gpt2, paths):
    root, texts = folder
    rows = Dataset.from_dict({"ids": gpt2(texts["train"]).input_ids})
    groups = rows.map(lambda batch: {"ids": [sum(batch["ids"], [])]}, batched=True, num_proc=2)
    expected = [window for stream in groups["ids"] for window in plain.packed(stream, 64, 64)]
    assert pairs(mistral.get_auto_dataset(gpt2, paths, root, None, 0.1, 64, 2)["train"]) == expected


def test_the_chunk_stage_gives_the_adapters_windows(folder, gpt2, paths):
    dataset = {"name": "files", "path": folder[0], "documents": "rows"}
    settings = {"role": "train", "chunker": "mistral_auto", "seqlen": 64, "stride": 48}
    chunks = ChunkDataset(stages.build("chunk", dataset=dataset, model=gpt2, **settings))
    adapted = mistral.get_auto_dataset(gpt2, paths, folder[0], None, 0.1, 64, 1, 48)["train"]
    assert [(item["input_ids"].tolist(), item["labels"].tolist()) for item in chunks] == pairs(adapted)


def test_a_missing_validation_split_is_seeded(tmp_path, gpt2):
    (tmp_path / "train.txt").write_text("".join(f"{number}\n" for number in range(100)))
    first, second = (mistral.get_auto_dataset(gpt2, None, str(tmp_path), None, share, 1) for share in (0.07, 7))
    held, kept = ([gpt2.decode(ids) for ids in first[split]["input_ids"]] for split in ("validation", "train"))
    assert sorted(map(int, held + kept)) == list(range(100))
    assert len(second["validation"]) == 7
    again = mistral.get_auto_dataset(gpt2, None, str(tmp_path), None, 0.07, 1)
    assert pairs(again["validation"]) == pairs(first["validation"])


def test_a_cut_arrow_file_is_written_again(folder, gpt2, paths):
    def validation():
        return mistral.get_auto_dataset(gpt2, paths, folder[0], None, 0.1, 8, 1, ignore_train=True)["validation"]

    expected = pairs(validation())
    (path,) = paths["preprocessed"].rglob("*.arrow")
    for size in (path.stat().st_size // 2, 0):
        path.write_bytes(path.read_bytes()[:size])
        assert pairs(validation()) == expected


def test_token_types_come_with_a_tokenizer_that_has_them(folder, paths):
    bert = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    item = mistral.get_auto_dataset(bert, paths, folder[0], None, 0.1, 8, ignore_train=True)["validation"][0]
    assert list(item) == [*bert("a"), "labels"]
    assert item["token_type_ids"] == [0] * 8


@pytest.mark.parametrize(("seqlen", "stride", "buffer"), [(32, None, 10000), (32, 0, None), (40, 15, 7), (21, 1, 50)])
def test_indexed_windows_and_their_order(folder, gpt2, paths, seqlen, stride, buffer):
    root, texts = folder
    options = {"shuffle_seed": 3, "train_shuffle_buffer_size": buffer}
    splits = mistral.build_indexed_dataset(gpt2, paths, "mine", None, root, seqlen, stride, **options)
    for split, rows in texts.items():
        expected = [
            {"input_ids": ids, "attention_mask": [1] * len(ids)} | ({"labels": labels} if stride else {})
            for ids, labels in plain.mistral_indexed(gpt2(rows).input_ids, seqlen, stride or seqlen)
        ]
        if split == "train" and buffer:
            expected = list(buffered(expected, 3, buffer))
        assert list(map(dict, splits[split])) == expected
    assert list(map(dict, pickle.loads(pickle.dumps(splits["validation"])))) == expected


def test_indexed_wikitext_without_train(corpora, gpt2, paths):
    splits = mistral.build_indexed_dataset(gpt2, paths, "wikitext", "wikitext-2-raw-v1", None, 128, ignore_train=True)
    rows = map(DETOKENIZERS["wikitext"], originals.wikitext_rows(corpora / "wikitext-2-raw/wiki.valid.raw"))
    expected = [ids for ids, _ in plain.mistral_indexed(gpt2(list(rows)).input_ids, 128, 128)]
    assert sorted(splits) == ["test", "validation"]
    assert [item.input_ids for item in splits["validation"]] == expected


@pytest.mark.parametrize(
    ("dataset_id", "text"), [("wikitext", "a-b"), ("Salesforce/wikitext", "a-b"), ("c4", "a @-@ b")]
)
def test_detokenizing_goes_by_the_id(tmp_path, dataset_id, text):
    dataset = DatasetDict(train=Dataset.from_dict({"text": ["a @-@ b"], "other": [1]}))
    assert mistral.auto_detokenize(dataset_id, dataset, tmp_path)["train"][0] == {"text": text, "other": 1}


@pytest.mark.parametrize("name", ["gpt2", pytest.param("mistral_tokenizer", marks=pytest.mark.newest)])
def test_real_lambada(corpora, paths, request, name):
    tokenizer, generator = request.getfixturevalue(name), mistral.ONLINE_EVAL_DATA_REGISTRY["lambada"]["generator"]
    rows = generator(tokenizer, paths, "EleutherAI/lambada_openai", seq_len=300)["test"]
    texts = originals.json_rows(corpora / "lambada/lambada_test.jsonl")
    assert len(rows) == 5153
    for index in range(0, 5153, 11):
        context, word = texts[index].rsplit(maxsplit=1)
        context, word = tokenizer.encode(context.strip()), tokenizer.encode(" " + word)
        padding = 300 - len(context + word)
        assert rows[index] == {
            "input_ids": context + word + [tokenizer.eos_token_id] * padding,
            "labels": [-100] * len(context) + word + [-100] * padding,
            "attention_mask": [1] * len(context + word) + [0] * padding,
        }


def test_mistakes_are_named(folder, gpt2, paths, tmp_path):
    with pytest.raises(UserError, match="stride=9"):
        mistral.get_auto_dataset(gpt2, paths, folder[0], None, seq_len=8, stride=9)
    with pytest.raises(UserError, match="wikitext-2-raw-v1"):
        mistral.get_auto_dataset(gpt2, paths, "wikitext", "wikitext-2")
    with pytest.raises(UserError, match="buffer"):
        mistral.build_indexed_dataset(gpt2, paths, "mine", None, folder[0], 8, train_shuffle_buffer_size=0)
    originals.write_rows(tmp_path / "test.jsonl", ["a b c"])
    with pytest.raises(UserError, match="3 tokens, more than seq_len=2"):
        mistral.get_lambada(gpt2, paths, str(tmp_path), seq_len=2)


def test_other_ids_and_subsets_go_to_the_hub():
    assert hub_ids.dataset_of("EleutherAI/lambada_openai", "de")["name"] == "hub"
    assert hub_ids.dataset_of("me/mine", "en", "body").items() >= {"id": "me/mine", "text_field": "body"}.items()
