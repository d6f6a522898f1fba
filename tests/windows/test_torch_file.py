import numpy as np
import pytest
import torch

from stages.windows.torch_file import write_torch_file


@pytest.mark.parametrize("options", [{"weights_only": True}, {"weights_only": False}, {"mmap": True}])
@pytest.mark.parametrize("lengths", [[1], [5, 0, 255, 256, 65536], [2] * 300], ids=["one", "unequal", "many"])
def test_torch_loads_what_it_would_have_saved(tmp_path, lengths, options):
    rows = np.split(np.random.default_rng(0).integers(2**40, size=sum(lengths)), np.cumsum(lengths)[:-1])
    write_torch_file(tmp_path / "samples.pt", rows)
    loaded = torch.load(str(tmp_path / "samples.pt"), **options)
    assert [tensor.tolist() for tensor in loaded] == [[row.tolist()] for row in rows]
    assert all(tensor.dtype == torch.int64 and tensor.is_contiguous() for tensor in loaded)
