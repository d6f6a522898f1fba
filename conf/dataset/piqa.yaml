# PIQA, as lm-evaluation-harness builds it.
source: task
task: piqa
split: null
protocol: choices
