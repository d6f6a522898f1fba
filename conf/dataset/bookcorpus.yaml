# BookCorpus, a sentence to a row, for calibration only: what LLM-Pruner uses.
source: bookcorpus
sampler: documents
defer: true
eval_split: null
