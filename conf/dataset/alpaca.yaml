# Alpaca's instructions and answers as plain text, in its own prompt, for calibration only.
source: alpaca
eval_split: null
