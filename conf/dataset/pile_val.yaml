# The Pile's validation set, for calibration only: what llm-awq and SmoothQuant use.
source: pile_val
sampler: documents
defer: true
eval_split: null
