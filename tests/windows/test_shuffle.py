import pytest

from stages.windows.chunkers import buffered


@pytest.mark.parametrize(
    ("seed", "size", "expected"),
    [(42, 4, "0421785639"), (0, 4, "3402587196"), (42, 10000, "1049658237"), (42, 1, "01234"), (42, 4, "")],
)
def test_the_order_is_mistrals(seed, size, expected):
    assert "".join(map(str, buffered(range(len(expected)), seed, size))) == expected
