"""A sentence on each protocol, setting and text, for a reader who did not run the study."""

from typing import Any

from stages.messages import printable
from stages.reporting.columns import Column
from stages.reporting.formatting import in_words

# By the kind of window, so that a project's own protocol is explained too.
WINDOWS = {
    "disjoint": "The text is cut into windows that do not overlap, and each token but a window's first is scored.",
    "sliding": "Windows overlap, and each scores only its new tokens, so that every token has some context.",
    "rolling": "Each document is scored whole, in windows that follow one another, as lm-evaluation-harness does.",
    "second_half": "The text is cut into windows that do not overlap, and only the second half of each is scored.",
    "overlapping": "Windows overlap as in GLM's evaluation, and each scores only its new tokens.",
    "passages": "Each passage is one window, and only its ending is scored.",
    "documents": "Each document is scored alone, in windows that do not overlap.",
    "replies": "Of a conversation, the assistant's replies are scored, each after the turns before it.",
    "choices": "Each choice is scored after its question, and the likeliest is the model's answer, as in "
    "lm-evaluation-harness.",
}
_NAMED_AFTER = {
    "gptq": " It is named after the GPTQ paper's evaluation, and says nothing of how a model was quantized.",
    "llama_cpp": " It is named after llama.cpp's llama-perplexity, and says nothing of what ran a model.",
}
SETTINGS = {
    "seqlen": "A window holds at most this many tokens. More context gives a lower perplexity.",
    "stride": "Each window starts this many tokens after the one before.",
    "limit": "Only the first so many windows, documents, passages or questions were scored.",
    "budget": "About so many tokens were scored, in windows that are spread over the whole text.",
    "shots": "So many solved examples stand before each question.",
    "replies": "The reference, or else the model, sampled the last reply of each conversation at temperature 1.",
    "sampled": "Whether a source's replies were sampled.",
    "reply_tokens": "A sampled reply has at most this many tokens.",
    "seed": "The seed with which the replies were sampled.",
    "recipe": "The settings are those of this paper's code.",
    "format": "The results were stored in this older format, which recorded fewer settings.",
    "split": "The part of the dataset that was scored.",
    "text": "A digest of the text. Equal digests mean the same documents.",
    "scored_tokens": "The number of scored tokens, and a digest of them.",
    "canonical": "False for a local copy that differs from the published dataset.",
    "bos": "Where a beginning-of-text token stands: as the tokenizer puts it, nowhere, or in each document or window.",
    "windows": "The way in which documents are cut into windows.",
    "words": "The rule by which words are counted for word perplexity.",
    "documents": "How the dataset's rows become documents.",
    "separator": "The text between rows that are joined.",
    "line_format": "The corpus whose file layout the rows follow.",
    "lines": "Each line of a text file is a row.",
    "text_field": "The field of each row that holds the text.",
    "domain": "What assigns each document to a domain.",
    "sources": "The datasets of the mixture, each of which is a domain.",
    "scored": "What was scored of each source: the replies, or all the text.",
    "rebuilt_tokenizer": "The tokenizer is as transformers 5 builds it, even if that drops a step of tokenizer.json.",
    "detokenizer": "The corpus's splitting of words and punctuation was undone, by this rule.",
    "detokenize_by": "The unit of text that the detokenizer was given.",
    "drop_final_newline": "One line feed was taken off the end of each document.",
    "chat_template_kwargs": "The arguments that the chat template was given, such as whether the model thinks.",
    "encoding": "What turned the text into tokens.",
    "specials_as_text": "Text such as <unk> was read as plain text, and not as a special token.",
    "slow_tokenizer": "The tokens are those of the slow tokenizer of transformers 4, which most papers' code loads.",
    "tokenizer_json": "The tokenizer is its tokenizer.json as it stands, as under transformers 4.",
    "no_legacy": "The slow Llama tokenizer was built with legacy=False.",
    "passage": "The rule that finds the ending of a passage that is to be predicted.",
    "accuracy": "The name under which accuracy was measured.",
    "eval_rows": "Only the first so many rows were used.",
    "train_rows": "Only the first so many rows were used for calibration.",
    "eval_draws": "So many random spans of documents were scored.",
    "eval_windows": "The text was cut after so many windows' worth of tokens.",
    "validation_share": "This share of the rows was held out, and only those were scored.",
    "split_seed": "The seed that picked the rows that were held out.",
    "split_by_content": "Each held-out row was picked by its own content.",
}
_TEXTS = {
    "prompts": "Version 1 of lmstages' model-written prompts, with replies that the reference or the model sampled",
    "wikitext": "Good and featured articles of the English Wikipedia",
    "ptb": "The Penn Treebank: sentences from the Wall Street Journal, lower-cased and with rare words replaced",
    "c4": "C4: English web pages from Common Crawl",
    "lambada": "LAMBADA: passages of novels whose last word is to be predicted",
    "pg19": "PG-19: whole books from before 1919",
    "proof_pile": "Proof-pile: mathematical papers and proofs",
    "pydocs": "The reference text that ships with Python",
    "text8": "Lower-case Wikipedia text without punctuation",
    "ultrachat": "UltraChat: generated conversations with an assistant",
    "piqa": "PIQA: which of two ways reaches an everyday physical goal",
    "arc_": "ARC: science questions from school exams",
    "hellaswag": "HellaSwag: which of four endings continues a scene",
    "winogrande": "WinoGrande: which of two nouns fills a blank",
    "boolq": "BoolQ: questions of yes or no about a passage",
    "openbookqa": "OpenBookQA: elementary science questions",
    "mmlu": "MMLU: exam questions in academic and professional subjects",
    "mixture": "Several datasets, each as a domain",
}


def about_text(column: Column) -> str:
    name, first = column.settings["dataset"], column.results[0].metrics
    known = (text for key, text in _TEXTS.items() if name.startswith(key) and len(name) <= len(key) + 10)
    split = f", from its {column.settings['split']} split" if column.settings["split"] in ("test", "validation") else ""
    windows = f"{first['windows']:,} window{'s' * (first['windows'] != 1)}"
    what = next(known, "A text that the study chose")
    if "questions" in first:
        return f"{what}. {first['questions']:,} questions were scored."
    return (
        f"{what}{split}. {first['tokens_scored']:,} tokens were scored, in {windows}. {about_sources(column)}".strip()
    )


def about_sources(column: Column) -> str:
    """What was scored of each source of a mixture, with its share of the tokens."""
    result, kinds = column.results[0], column.settings.get("scored") or {}
    if not column.settings.get("sources"):
        return ""
    words = {"replies": "the replies in {}", "text": "plain text of {}", None: "from {}"}
    total, parts = result.metrics["tokens_scored"], []
    for name, metrics in sorted(result.domains.items(), key=lambda item: -item[1]["tokens_scored"]):
        parts.append(f"{metrics['tokens_scored'] / total:.0%} are {words[kinds.get(name)].format(printable(name))}")
    return f"Of the tokens, {in_words(parts, 12)}."


def about_setting(key: str, settings: dict[str, Any]) -> str:
    if key == "protocol":
        how = WINDOWS.get(settings.get("windows", ""), "A protocol is a way to cut the text into windows.")
        return f"A protocol is a way of measuring. {how}{_NAMED_AFTER.get(settings['protocol'], '')}"
    return SETTINGS.get(key, "A setting of the evaluation.")
