# Samples, compress.py, scores and a table, for each cell of the matrix in params.yaml.
# Under --defaults a command reads only the keys that are written here, so DVC sees every change.
# For a published corpus, write dataset=c4 or dataset=wikitext2 in place of dataset.path, and take its file out of deps.
stages:
  sample:
    matrix:
      calibration: ${calibration}
      seed: ${seeds}
    cmd: >-
      lmstages sample --defaults model=${original} dataset.path=data/${item.calibration}.txt
      nsamples=${nsamples} seqlen=${seqlen} seed=${item.seed}
      --out samples/${item.calibration}-s${item.seed}
    deps:
      - data/${item.calibration}.txt
    outs:
      - samples/${item.calibration}-s${item.seed}

  compress:
    matrix: &cells
      calibration: ${calibration}
      bits: ${bits}
      seed: ${seeds}
    cmd: >-
      python compress.py ${original} samples/${item.calibration}-s${item.seed} ${item.bits}
      models/${item.calibration}-w${item.bits}-s${item.seed}
    deps:
      - compress.py
      - samples/${item.calibration}-s${item.seed}/input_ids.npy
    outs:
      - models/${item.calibration}-w${item.bits}-s${item.seed}

  evaluate:
    matrix: *cells
    cmd: >-
      lmstages evaluate --defaults models/${item.calibration}-w${item.bits}-s${item.seed} reference=${original}
      dataset.path=data/test.txt seqlen=${seqlen} budget=${budget}
      name=${item.calibration}-w${item.bits}
      tags.calibration=${item.calibration} tags.bits=${item.bits} tags.seed=${item.seed}
      --out results/${item.calibration}-w${item.bits}-s${item.seed}
    deps:
      - data/test.txt
      - models/${item.calibration}-w${item.bits}-s${item.seed}
    outs:
      - results/${item.calibration}-w${item.bits}-s${item.seed}

  report:
    cmd: >-
      lmstages report results --over seed --metrics perplexity,kl_divergence
      --x tags.bits --series calibration --out table
    params: [calibration, bits, seeds]
    deps: [results]
    outs: [table]
