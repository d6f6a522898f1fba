import json
import subprocess

import numpy as np
import pytest
import torch
from datasets import load_from_disk
from transformers import AutoTokenizer

from stages.export.arrow import windows_dataset
from stages.export.samples import to_dataset, write_text
from stages.messages import UserError
from stages.util.ragged import Ragged
from stages.windows.chunkers import chunk
from tests.projects import environment, forking_programs
from tests.tokens.toys import sentencepiece, wrap


def sample_folder(folder, tokenizer, rows):
    (folder / "manifest.json").write_text(json.dumps({"stage": "sample"}))
    tokenizer.backend_tokenizer.save(str(folder / "backend.json"))
    np.save(folder / "input_ids.npy", np.array(rows))
    return folder


def export(*arguments, cwd):
    return subprocess.run(
        [forking_programs() / "python", "-m", "stages.export", *arguments],
        cwd=cwd,
        env=environment(),
        capture_output=True,
        text=True,
    )


def test_a_dataset_keeps_large_ids():
    rows = [[0, 65_536], [262_143, 2**32 - 1]]
    assert to_dataset(torch.tensor(rows)).to_dict() == {"input_ids": rows, "attention_mask": [[1, 1]] * 2}
    with pytest.raises(UserError, match=r"\[nsamples, seqlen\]"):
        to_dataset(torch.ones(2, 2))


def test_windows_in_arrow_keep_large_ids_and_follow_their_content(tmp_path):
    for last in (262_143, 5):
        tokens = Ragged.of([[1, 2, 3, last]], np.uint32)
        plan, _ = chunk(tokens.offsets, "documents", 3, 2)
        columns = {"input_ids": "int32", "attention_mask": "int8", "labels": "int64"}
        assert windows_dataset(tokens, plan, 3, columns, 9, tmp_path).to_dict() == {
            "input_ids": [[1, 2, 3], [3, last, 9]],
            "attention_mask": [[1, 1, 1], [1, 1, 0]],
            "labels": [[1, 2, 3], [-100, last, -100]],
        }


def test_text_has_no_broken_characters_at_the_cuts(gpt2, tmp_path):
    broken = gpt2.encode("語 a\r\nb<|endoftext|> 語")[1:-1]
    assert gpt2.decode(broken).count("\ufffd") == 2
    write_text(sample_folder(tmp_path, gpt2, [broken] * 2), tmp_path / "out.txt")
    assert (tmp_path / "out.txt").read_bytes() == b" a\r\nb<|endoftext|> \n\n a\r\nb<|endoftext|> \n"


@pytest.mark.newest
def test_text_leaves_the_leading_bos_to_llama_cpp(shared, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(shared / "tokenizers/mistral-7b-v0.1")
    write_text(sample_folder(tmp_path, tokenizer, [tokenizer.encode("the <unk>")]), tmp_path / "out.txt")
    assert (tmp_path / "out.txt").read_text() == "the <unk>\n"


def test_the_command_writes_each_format(build, corpus, gpt2, texts, tmp_path):
    settings = ["dataset=files", f"dataset.path={corpus}", "dataset.documents=rows"]
    drawn = ["seqlen=16", "nsamples=4"]
    for arguments in (
        ["dataset", "saved", *drawn],
        ["text", "deep/a.txt", *drawn],
        ["megatron", "tokens", "--append-eod"],
    ):
        done = export(*arguments, *settings, cwd=tmp_path)
        assert (done.returncode, done.stdout.splitlines()[-1:]) == (0, arguments[1:2]), done.stderr
    samples = np.load(build("sample", seqlen=16, nsamples=4) / "input_ids.npy").tolist()
    assert load_from_disk(tmp_path / "saved").to_dict()["input_ids"] == samples
    assert (tmp_path / "deep/a.txt").read_text()[:-1].split("\n\n") == [gpt2.decode(s).strip("\ufffd") for s in samples]
    expected = [token for ids in gpt2(texts).input_ids if ids for token in ids + [50256] * (ids[-1] != 50256)]
    assert np.fromfile(tmp_path / "tokens.bin", "<u2").tolist() == expected


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["text", "dataset=ptb"], "destination"), (["dataset", "."], "new folder"), (["text", "a", "sed=1"], "sed")],
)
def test_the_command_names_mistakes_and_spares_files(tmp_path, arguments, cause):
    (tmp_path / "mine").write_text("kept")
    done = export(*arguments, cwd=tmp_path)
    assert done.returncode and cause in done.stderr and "Traceback" not in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_text_under_byte_fallback_loses_at_most_a_character_at_each_cut(tmp_path):
    tokenizer, text = wrap(sentencepiece()), "ພາສາລາວ" * 8
    ids = tokenizer(text, add_special_tokens=False).input_ids
    assert len(ids) > 2 * len(text)  # each character is spelt as bytes
    write_text(sample_folder(tmp_path, tokenizer, [ids[5:105]]), tmp_path / "out.txt")
    written = (tmp_path / "out.txt").read_text("utf-8").strip()
    assert written in text and len(written) >= 100 // 3 - 1
