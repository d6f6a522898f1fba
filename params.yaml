# Overrides of conf/, for `dvc repro` and the stage commands. Any key may be added, such as `bos: window`.
# A null leaves the key at its default.
recipe: null  # such as wanda; any key below that is not null overrides it
dataset: null  # pydocs by default; for your own text: {name: files, path: corpus/}
eval_dataset: null
model: openai-community/gpt2
seqlen: null
nsamples: null
seed: null
protocol: null
stride: null
limit: null
reference: null
dtype: auto
