import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stages import build
from stages.config.compose import Conf, combine, compose
from stages.config.overrides import from_params, from_python, from_words, merged, to_word
from stages.messages import UserError

CONF = Conf.read()
AWKWARD = (0.00005, "1234e56", "\n\n")


def composed(*words):
    return compose(CONF, combine(CONF, {}, from_words(words)[0]))


def awkward(config):
    return config.dataset.validation_share, config.revision, config.dataset.separator


@pytest.mark.parametrize("separator", ["\\n\\n", "\n\n", '"\\n\\n"'])
def test_awkward_values_arrive_intact_from_a_command_line(separator):
    words = ["dataset=ptb_new", "dataset.validation_share=5e-5", "revision=1234e56", f"dataset.separator={separator}"]
    assert awkward(composed(*words)) == AWKWARD


@pytest.mark.parametrize("prefix, newline", [("", "\n"), ("\ufeff", "\r\n")])
def test_awkward_values_arrive_intact_from_params(tmp_path, prefix, newline):
    text = 'revision: 1234e56\nseqlen:\ndataset:\n  name: ptb_new\n  validation_share: 5e-5\n  separator: "\\n\\n"\n'
    (tmp_path / "params.yaml").write_text(prefix + text, "utf-8", newline=newline)
    assert awkward(compose(CONF, from_params(tmp_path / "params.yaml"))) == AWKWARD


@pytest.mark.parametrize(
    "text, message", [("seed: 1\nseed: 2", "seed twice"), ("seed=1", "key: value"), ("a: [", "YAML")]
)
def test_a_mistake_in_params_is_named(tmp_path, text, message):
    (tmp_path / "params.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        from_params(tmp_path / "params.yaml")


@pytest.mark.parametrize("path", ["my data/é (1),*.txt", "${oc.env:HOME}", "???", "C:\\new\\a.txt", "007", "a=b"])
def test_a_path_stays_text_and_serves_both_roles(path):
    config = composed("dataset=files", f"dataset.path={path}")
    assert config.dataset.path == config.eval_dataset.path == path


@given(st.sampled_from(["dataset.path", "dataset.separator"]), st.text("a ,'\"\\n\n$;`null", max_size=8))
def test_a_printed_override_reads_back(key, value):
    assert from_words(shlex.split(to_word(key, value))) == [{key: value}]


@pytest.mark.parametrize(
    "word, message",
    [
        ("seqln=8", "Did you mean seqlen"),
        ("path=x", "Did you mean dataset.path"),
        ("seqlen=long", "seqlen cannot be"),
        ("seqlen=1.5", "seqlen cannot be"),
        ("size_bytes=1e999", "size_bytes cannot be"),
        ("dataset=notes.txt", "For your own files set dataset.path"),
        ("nsamples=0", "at least 1"),
        ("dataset=wikitext3", "Choose from .*wikitext2"),
        ("dataset.sampler=any", "choose from stream"),
        ("seed", "key=value"),
        ("nsamples=1000000000000", "at most 10,000,000"),
        ("dataset.eval_draws=1000000000000", "at most"),
        ("seed=-1", "at least 0"),
        ("dataset.split_seed=-1", "at least 0"),
        ("dataset.validation_share=nan", "at least 0"),
        ("batch_size=0", "at least 1"),
        ("limit=0", "at least 1"),
        ("chunker=pak", "choose from pack"),
        ("dtype=fp16", "choose from auto"),
        ("bos=true", "choose from tokenizer"),
        ("dataset.source=wiki", "choose from pydocs"),
        ("dataset.documents=pages", "choose from joined"),
        ("dataset.detokenizer=wiki", "choose from wikitext"),
        ("dataset.lines=perhaps", "dataset.lines cannot be"),
        ("protocol.windows=strided", "choose from disjoint"),
        ("protocol.accuracy=perplexity", "already names"),
        ("protocol.accuracy=loss_low", "already names"),
        ("protocol.passage=harness", "needs protocol.windows=passages"),
        ("dataset.sources=3", "never reads dataset.sources"),
        ("dataset=ptb dataset.text_field=x", "dataset=ptb never reads dataset.text_field"),
        ("dataset=ptb dataset.path=x", "never reads dataset.path.*dataset=files"),
        ("dataset=files dataset.revision=x", "never reads dataset.revision"),
        ("eval_dataset=ptb eval_dataset.lines=true", "never reads eval_dataset.lines"),
        ("dataset=mixture dataset.separator=x", "mixture never reads"),
    ],
)
def test_a_mistake_is_named(word, message):
    with pytest.raises(UserError, match=message):
        composed(*word.split())


@pytest.mark.parametrize(
    "given, message",
    [
        ({"dataset": {"name": "mixture", "sources": 3}}, "needs named datasets"),
        ({"dataset": {"name": "mixture", "sources": [{"weight": 1}]}}, "needs a name"),
        ({"dataset": {"name": "mixture", "sources": {"ptb": "much"}}}, "must be a number"),
        ({"dataset": "files"}, "needs dataset.path"),
        ({"nsamples": 10**6, "seqlen": 10**6}, "past the limit"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused_before_any_stage_runs(project, steps, given, message):
    with pytest.raises(UserError, match=message):
        build("sample", model="model", **given)
    assert steps() == []


def test_a_sweep_gives_each_combination():
    combinations = from_words(["seed=range(2)", "revision=1234e56,'a,b'"], split_all=True)
    assert [tuple(one.values()) for one in combinations] == [(0, "1234e56"), (0, "a,b"), (1, "1234e56"), (1, "a,b")]


def test_the_protocol_is_the_evaluation_dataset_s_own():
    config = composed("dataset=files", "dataset.path=a", "eval_dataset=lambada_openai")
    assert (config.protocol.name, config.eval_dataset.path) == ("lambada", None)
    assert composed("dataset=lambada", "protocol=lambada_strict").protocol.passage == "strict"


def test_another_dataset_drops_the_first_one_s_settings():
    weak = from_python({"dataset": {"name": "files", "separator": " "}, "seed": 1})
    assert merged(weak, {"dataset": "ptb"}) == {"dataset": "ptb", "seed": 1}


def test_every_option_composes():
    for group in ("dataset", "protocol"):
        assert all(getattr(composed(f"{group}={name}"), group).name == name for name in CONF.options(group))


def test_numbers_and_torch_s_names_are_taken_as_people_write_them():
    import torch

    typed = composed("budget=1e5", "size_bytes=4.1e9", "seqlen=512.0", f"seed={2**53 + 1}", "revision=1e5")
    assert (typed.budget, typed.size_bytes, typed.seqlen) == (100_000, 4_100_000_000, 512)
    assert (typed.seed, typed.revision) == (2**53 + 1, "1e5")
    given = {"size_bytes": 1001 * 4.25 / 8, "dtype": torch.bfloat16, "device": torch.device("cuda", 1), "budget": 1e3}
    assert from_python(given) == {"size_bytes": 532, "dtype": "bfloat16", "device": "cuda:1", "budget": 1000}
