"""Per-token losses of any model on any plan."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from stages.executor import Arrays, Executor
from stages.messages import UserError
from stages.ragged import Ragged
from stages.scoring.batches import token_indices
from stages.scoring.engine import Job, Session
from stages.scoring.head import compared, losses
from stages.scoring.reference import Reference
from stages.scoring.softmax_route import SoftmaxRoute
from stages.scoring.workload import Workload, check_finite
from stages.windows.plan import Plan


@dataclass(frozen=True)
class Scores:
    arrays: dict[str, np.ndarray]  # an entry for each scored token, in the plan's order
    facts: dict[str, Any]  # the fields of `RunFacts`, and how any reference was run


def score(
    model: Any,
    ids: Ragged,
    plan: Plan,
    *,
    seqlen: int,
    vocab_size: int,
    batch_size: int | None = None,
    logits: str = "float32",
    executor: Executor = Executor(),  # noqa: B008 (frozen)
    reference: Path | None = None,
    accuracy: bool = False,
) -> Scores:
    """`nll`; with `accuracy` also `correct`; with a `reference` folder also `reference_nll`, `kl` and `agree`."""
    workload = Workload(model, Job(ids, plan, seqlen, vocab_size, batch_size, logits))
    stored = Reference.open(reference, plan) if reference else None
    work = partial(_score_part, plan, stored, accuracy)
    arrays: Arrays = {}
    for windows, part in workload.run(work, executor, "Scoring"):
        if not arrays:
            arrays = {name: np.empty(plan.scored.sum(), values.dtype) for name, values in part.items()}
        indices = token_indices(plan, windows)
        for name, values in part.items():
            arrays[name][indices] = values
    facts = workload.facts | {"notes": [f"About the model: {note}" for note in workload.facts["notes"]]}
    if stored:
        facts["notes"] += [f"About the reference: {note}" for note in stored.facts["notes"]]
        facts |= {f"reference_{key}": stored.facts[key] for key in ("dtype", "logits")}
    return Scores(arrays, facts)


def _score_part(
    plan: Plan, reference: Reference | None, accuracy: bool, session: Session, windows: np.ndarray
) -> Arrays:
    head = session.head
    stored = reference.reader(token_indices(plan, windows)) if reference else None

    if session.softmax is None:
        session.softmax = SoftmaxRoute(int(plan.scored.sum()) * head.width * (2 if reference else 1))

    def reduce(states: Tensor, targets: Tensor, tokens: slice) -> list[dict[str, Tensor]]:
        if reference is None or stored is None:
            return session.softmax.run(partial(losses, head, states, targets, accuracy), states.device)
        if session.reference_head is None:
            session.reference_head = reference.head(states.device)
        work = partial(compared, head, states, session.reference_head, stored.take(tokens, states.device), targets)
        return session.softmax.run(work, states.device)

    arrays = {name: values.numpy() for name, values in session.run(plan[windows], reduce).items()}
    check_finite(np.isfinite(arrays["nll"]), plan, windows, "The loss", session.facts.dtype)
    if reference:
        finite = np.isfinite(arrays["reference_nll"])
        check_finite(finite, plan, windows, "The reference's loss", reference.facts["dtype"])
        if not np.isfinite(arrays["kl"]).all():
            raise UserError(
                "The KL divergence is not finite: the model rules out a token that the reference allows. "
                "Mask the same ids in both, or score without a reference."
            )
    return arrays
