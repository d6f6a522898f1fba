# Version 1 of the built-in, model-written prompts. The reference, or else the model, answers them.
source: prompts
sampler: shuffled_rows
protocol: chat
