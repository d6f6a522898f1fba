# A stage is given its own settings and the files listed here, and nothing else. Together they are its cache key.
# The stage commands and the Python API read this same graph, and so share the cache with `dvc repro`.
stages:
  configure:
    cmd: python -m stages.configure
    always_changed: true
    params:
      - params.yaml:
    outs: [out/settings]

  tokenizer:
    cmd: python -m stages.tokenizer --dvc
    deps: [out/settings/tokenizer.json]
    outs: [out/tokenizer]

  download:
    foreach: [train, eval]
    do:
      cmd: python -m stages.download --dvc ${item}
      deps:
        - out/settings/${item}/download.json
      outs:
        - out/${item}/download

  detokenize:
    foreach: [train, eval]
    do:
      cmd: python -m stages.detokenize --dvc ${item}
      deps:
        - out/settings/${item}/detokenize.json
        - out/${item}/download/data
        - out/${item}/download/provenance.json
      outs:
        - out/${item}/detokenize

  tokenize:
    foreach: [train, eval]
    do:
      cmd: python -m stages.tokenize --dvc ${item}
      deps:
        - out/settings/${item}/tokenize.json
        - out/${item}/detokenize/data
        - out/${item}/detokenize/provenance.json
        - out/tokenizer/backend.json
        - out/tokenizer/options.json
      outs:
        - out/${item}/tokenize

  chunk:
    foreach: [train, eval]
    do:
      cmd: python -m stages.chunk --dvc ${item}
      deps:
        - out/settings/${item}/chunk.json
        - out/${item}/tokenize/data
        - out/${item}/tokenize/provenance.json
        - out/tokenizer/backend.json
        - out/tokenizer/options.json
        - out/tokenizer/specials.json
      outs:
        - out/${item}/chunk

  sample:
    cmd: python -m stages.sample --dvc
    deps:
      - out/settings/sample.json
      - out/train/chunk/data
      - out/train/chunk/provenance.json
      - out/tokenizer/backend.json
      - out/tokenizer/options.json
    outs: [out/sample]

  # The two stages that run a model depend on the ids and the windows, and on no name, count or note.
  reference:
    cmd: python -m stages.reference --dvc
    deps:
      - out/settings/reference.json
      - out/eval/chunk/data/values.npy
      - out/eval/chunk/data/offsets.npy
      - out/eval/chunk/data/plan.npy
      - out/eval/chunk/data/facts.json
    outs: [out/reference]

  score:
    cmd: python -m stages.score --dvc
    deps:
      - out/settings/score.json
      - out/eval/chunk/data/values.npy
      - out/eval/chunk/data/offsets.npy
      - out/eval/chunk/data/plan.npy
      - out/eval/chunk/data/facts.json
      - out/reference/data
    outs: [out/score]

  evaluate:
    cmd: python -m stages.evaluate --dvc
    deps:
      - out/settings/evaluate.json
      - out/score/data
      - out/eval/chunk/data
      - out/eval/chunk/provenance.json
      - out/tokenizer/backend.json
      - out/tokenizer/options.json
    outs: [out/evaluate]

  report:
    cmd: python -m stages.report --dvc
    deps: [out/settings/report.json, out/sample, out/evaluate]
    outs: [out/report]

metrics:
  - out/evaluate/headline.json

plots:
  - out/evaluate/windows.csv:
      x: window
      y: mean_nll
      title: Mean negative log-likelihood of each window
