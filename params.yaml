# Overrides of conf/, for `dvc repro` and the stage commands. Any key may be added, such as `bos: window`.
# A null leaves the key at its default.
dataset: pydocs  # for your own text: {name: files, path: corpus/}
eval_dataset: null
model: openai-community/gpt2
seqlen: null
nsamples: 128
seed: 0
protocol: null
stride: null
limit: null
reference: null
dtype: auto
