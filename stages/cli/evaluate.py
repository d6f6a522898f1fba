"""`lmstages evaluate`: the main table of its results, a line of JSON for each, and bounds that must hold."""

import json
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from typing import Any

from stages.cli import stage
from stages.cli.bounds import Bound, add_require, exit_if_unmet
from stages.cli.summary import summary
from stages.cli.sweep import each_output
from stages.messages import say, say_if_verbose, terminal_width, without_advice, wrapped
from stages.reporting import formats, tables
from stages.reporting.study import Study
from stages.result.folders import write_results
from stages.result.result import Result
from stages.run.request import Output, Request
from stages.scoring.metrics import METRICS, RESERVED_NAMES

_CHAT, _RAW_TEXT = "chat", "raw text"


def add_arguments(parser: ArgumentParser, name: str) -> None:
    stage.add_arguments(parser, name, _evaluate)
    parser.add_argument("--metrics", metavar="NAMES", help="the table's metrics, such as perplexity,kl_p99")
    parser.add_argument("--json", action="store_true", help="print each result as a line of JSON too")
    add_require(parser, "kl_divergence<=0.02")
    stage.add_out(parser, "also write the results to this folder, which any home can read")


def _is_metric(name: str) -> bool:
    name = name.rpartition(".")[2].removeprefix("reference_")
    return name in RESERVED_NAMES or "accuracy" in name


def _evaluate(requests: list[Request], arguments: Namespace) -> None:
    bounds, outputs = [Bound.parse(text, _is_metric, METRICS) for text in arguments.require], []
    tables.checked_metrics(Study.of([]), arguments.metrics)
    shows_each_folder = arguments.json or not (sys.stdout.isatty() or arguments.out)
    failures, kinds = list[str](), set[str]()
    try:
        for request, output in each_output("evaluate", requests, arguments):
            assert output.result
            kinds.add(request.ask("the kind of text", _kind_of_text))
            outputs.append(output)
            say_if_verbose(summary(output))
            values, why = output.result.to_dict(), "the result has no such metric"
            failures += filter(None, (one.failure(values["name"], values.get(one.metric), why) for one in bounds))
            if shows_each_folder:
                print(*[json.dumps(values)] * arguments.json, output.folder, sep="\n", flush=True)
        if arguments.out:
            write_results([_as_asked(output) for output in outputs], arguments.out)
    finally:
        if outputs:
            say(_tables_and_notes(outputs, arguments.metrics))
    if _RAW_TEXT in kinds and _CHAT not in kinds:
        say(wrapped("This model has a chat template, and raw text can misjudge a chat model. Try dataset=prompts."))
    if arguments.out or not shows_each_folder:
        print(arguments.out or outputs[-1].folder)
    exit_if_unmet(failures)


def _kind_of_text(context: Any, runner: Any) -> str:
    """Whether the text is chat, or raw text for a model with a chat template."""
    if context.config.protocol.windows == "choices" or not context.frozen(context.tokenizer_step("eval")).chat:
        return "other"
    counts = runner.result(context.step("chunk@eval"), ()).counts
    return _CHAT if counts.get("chat") or context.config.protocol.windows == "replies" else _RAW_TEXT


def _as_asked(output: Output) -> Result:
    """The result under the command's own labels. The home may know it by others, which a folder must not depend on."""
    assert output.evaluation and output.result
    return replace(Result.of_folder(output.result.folder, output.evaluation["labels"]), overlaps=output.result.overlaps)


def _tables_and_notes(outputs: list[Output], metrics: str | None) -> str:
    """The tables and the notes as text. Intervals are shown if there is a single result."""
    results = {output.result.id: output.result for output in outputs if output.result}
    study = Study.of(list(results.values()))
    main = tables.main_table(study, tables.checked_metrics(study, metrics), intervals=len(results) == 1)
    by_domain = (tables.domain_table(study, column) for column in study.columns)
    shown = [*(replace(table, intervals=False) for table in by_domain if table.rows), main]
    noted = {note for result in results.values() for note in result.notes}
    warnings = [(warning, without_advice(warning)) for output in outputs for warning in output.warnings]
    hints = dict.fromkeys(whole.removeprefix(fact).strip() if fact in noted else whole for whole, fact in warnings)
    text = "\n\n".join(formats.terminal(table, terminal_width()) for table in shown)
    return "\n".join([text, *(wrapped(f"Note: {hint}") for hint in hints if hint)])
