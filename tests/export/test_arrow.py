import os

import pytest

from stages.export.arrow import windows_dataset
from stages.util.ragged import Ragged
from stages.windows.plan import Plan


@pytest.mark.parametrize("harm", [lambda content: content[:-40], lambda content: content.replace(b"zz", b"zy")])
def test_a_damaged_file_is_written_again_and_an_intact_one_is_kept(tmp_path, harm):
    ids = [1, 2, 3, int.from_bytes(b"zz", "big")]

    def rows():
        dataset = windows_dataset(Ragged.of([ids]), Plan.of([0, 2], 2), 2, {"input_ids": "int32"}, folder=tmp_path)
        return dataset.to_dict()["input_ids"]

    assert rows() == [ids[:2], ids[2:]]
    (path,) = tmp_path.glob("lmstages/*.arrow")
    os.utime(path, (0, 0))
    assert rows() and path.stat().st_mtime == 0
    path.write_bytes(harm(path.read_bytes()))
    assert rows() == [ids[:2], ids[2:]]
