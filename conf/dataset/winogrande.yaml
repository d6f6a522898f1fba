# WinoGrande, as lm-evaluation-harness builds it.
source: task
task: winogrande
split: null
protocol: choices
