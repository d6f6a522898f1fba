# The Pile's first 10,000 documents, for calibration only: what auto-round uses.
source: pile_10k
sampler: documents
defer: true
eval_split: null
