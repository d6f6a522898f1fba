# LLM-Pruner, whose short windows give far higher perplexities than the others'.
slow_tokenizer: true
dataset: bookcorpus
eval_dataset: wikitext2
nsamples: 10
seed: 42
sample_seqlen: 64
protocol.seqlen: 128
calibration:
  other: {sampler: distinct_documents}
