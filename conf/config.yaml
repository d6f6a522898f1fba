# The defaults. Override them in params.yaml or on the command line; `python -m stages.sample --help` explains each.
defaults:
  - dataset: pydocs
  - dataset@eval_dataset: ${dataset}
  - protocol: gptq
  - _self_

model: openai-community/gpt2
revision: null
trust_remote_code: false
tokenizer: null
specials_as_text: null
seqlen: null
stride: null

# Calibration and training
nsamples: 128
seed: 0
chunker: pack
eos_between: false
pad_id: null
pad_to: null

# Evaluation
bos: null
limit: null
reference: null
reference_revision: null
dtype: auto

# How to run. None of these changes a result.
role: null
device: null
batch_size: null
workers: null
executor: local
pull: false
