"""Where each projection lies in a matrix into which transformers has fused several, such as a gate and an up."""


def interleaves(model_type: str | None) -> bool:
    """Whether the projections take turns row by row. In other models each has its rows in one piece."""
    return model_type == "gpt_oss"


def fused_rows(outputs: int, count: int, is_interleaved: bool) -> list[slice]:
    size = outputs // count
    return [
        slice(part, None, count) if is_interleaved else slice(part * size, (part + 1) * size) for part in range(count)
    ]
