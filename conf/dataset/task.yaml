# A multiple-choice task or group of lm-evaluation-harness: dataset.task, dataset.shots and dataset.include_path.
source: task
split: null
protocol: choices
