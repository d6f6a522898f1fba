"""The best types for a target size, beside the stock type of the nearest size."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from stages.allocation.format import Layout, Types
from stages.allocation.knapsack import FILLED, Knapsack, Option
from stages.messages import UserError, in_units

Prices = Mapping[str, Mapping[str, float]]  # the estimated KL divergence, by tensor and type
CURVE_POINTS = 200


@dataclass(frozen=True)
class Target:
    """One of `file_bytes`, `bits` and `stock` is set."""

    label: str  # as it was typed
    file_bytes: int | None = None
    bits: float | None = None  # for each weight, without the header
    stock: str | None = None
    types: list[str] | None = None  # that may be chosen; None for all
    keep_stock: list[str] | None = None  # a tensor whose name holds one of these keeps its stock type

    def room_in(self, layout: Layout) -> int:
        """The most bytes that the weights may take."""
        if self.bits:
            return math.floor(self.bits * layout.parameters / 8)
        if self.stock and self.stock not in layout.stock:
            raise UserError(f"{self.stock} gives this model types that cannot be priced. Give target_size in bytes.")
        file_bytes = self.file_bytes or layout.weight_bytes(layout.stock[str(self.stock)]) + layout.min_header
        return file_bytes - layout.max_header


def check_is_reachable(target: Target, layout: Layout) -> None:
    """Refuse a target before there are any prices, as if every tensor will have them."""
    prices = {name: {kind: 1 / size for kind, size in sizes.items()} for name, sizes in layout.sizes.items()}
    _best_types(target, layout, prices)


def allocate(target: Target, layout: Layout, prices: Prices) -> dict[str, Any]:
    """The content of allocation.json."""
    types, stock, knapsack = _best_types(target, layout, prices)

    def described(chosen: Types) -> dict[str, Any]:
        size = layout.weight_bytes(chosen)
        numbers = {"bytes": size + layout.max_header, "bits": 8 * size / layout.parameters}
        return numbers | {"kl": _kl_of(chosen, prices)}

    def row(name: str) -> dict[str, Any]:
        parameters, kind, usual = math.prod(layout.shapes[name]), types[name], layout.stock[stock][name]
        size, estimates = layout.sizes[name][kind], prices.get(name, {})
        chosen = {"type": kind, "bytes": size, "bits": 8 * size / parameters, "kl": estimates.get(kind)}
        return {
            "tensor": name,
            "parameters": parameters,
            **chosen,
            "stock_type": usual,
            "stock_kl": estimates.get(usual),
        }

    size, (sizes, kl) = layout.weight_bytes(types), knapsack.curve()
    points = np.unique(np.searchsorted(sizes, np.linspace(sizes[0], sizes[-1], CURVE_POINTS)).clip(max=len(sizes) - 1))
    others = layout.other_bytes + layout.max_header
    return {
        "target_size": target.label,
        **described(types),
        "min_bytes": size + layout.min_header,
        "max_bytes": size + layout.max_header,
        "stock": {"name": stock, **described(layout.stock[stock])},
        "notes": _notes(target, layout, prices, types),
        "tensors": list(map(row, types)),
        "stock_types": [{"name": name, **described(one)} for name, one in layout.stock.items()],
        "curve": [{"bytes": int(sizes[point]) + others, "kl": float(kl[point])} for point in points],
    }


def _best_types(target: Target, layout: Layout, prices: Prices) -> tuple[Types, str, Knapsack]:
    """The types, the nearest stock type, and the knapsack that chose."""
    for word in target.keep_stock or []:
        if not any(word in name for name in layout.sizes):
            raise UserError(
                f"keep_stock has {word!r}, which is in no tensor's name. They are like {max(layout.sizes)}."
            )
    room = target.room_in(layout)
    stock = target.stock or min(layout.stock, key=lambda name: abs(layout.weight_bytes(layout.stock[name]) - room))
    usual = layout.stock[stock]
    options = {name: _options(target, name, layout, prices, usual[name]) for name in layout.sizes}
    knapsack, room = Knapsack(options), room - layout.other_bytes
    # The room is less than a stock file's weights by the doubt about its header, so that file is a choice of its own.
    is_allowed = target.stock and all(usual[name] in (one.type for one in some) for name, some in options.items())
    choices = [usual] if is_allowed else []
    largest = sum(max(some).bytes for some in options.values())
    if room >= knapsack.min_bytes and (1 - FILLED) * room <= largest:
        choices.insert(0, knapsack.choose(room))
    if not choices:
        which, size = ("smallest", knapsack.min_bytes) if room < knapsack.min_bytes else ("largest", largest)
        size += layout.other_bytes
        bits = math.ceil(8000 * size / layout.parameters) / 1000
        raise UserError(
            f"target_size={target.label} cannot be reached{' with these types' * bool(target.types)}. The {which} "
            f"size is {size + layout.max_header} bytes ({in_units(size + layout.max_header)}), or {bits:g}bpw."
        )
    return min(choices, key=lambda types: _kl_of(types, prices)), stock, knapsack


def _options(target: Target, name: str, layout: Layout, prices: Prices, usual: str) -> list[Option]:
    """A tensor that has no estimate, or that none of the allowed types suits, keeps its stock type."""
    sizes, estimates = layout.sizes[name], prices.get(name, {})
    kinds = [kind for kind in estimates if target.types is None or kind in target.types]
    if not kinds or any(word in name for word in target.keep_stock or []):
        kinds = [usual]
    return [Option(sizes[kind], estimates.get(kind, 0), kind) for kind in kinds]


def _kl_of(types: Types, prices: Prices) -> float:
    return sum(prices[name].get(kind, 0) for name, kind in types.items() if name in prices)


def _notes(target: Target, layout: Layout, prices: Prices, types: Types) -> list[str]:
    notes = []
    if unpriced := [name for name in types if name not in prices]:
        notes.append(
            f"{len(unpriced)} of the {len(types)} tensors, such as {unpriced[0]}, have no estimate and keep their "
            "stock types. The estimated KL divergences leave them out."
        )
    if target.types and (unsuited := [name for name in prices if not set(target.types) & prices[name].keys()]):
        notes.append(
            f"None of the types suits the width of {len(unsuited)} tensors, such as {unsuited[0]}, so those keep their "
            "stock types."
        )
    if (left := 1 - layout.weight_bytes(types) / target.room_in(layout)) > FILLED:
        notes.append(f"The best choice is {left:.1%} smaller than the target, since no larger type that helps fits.")
    return notes
