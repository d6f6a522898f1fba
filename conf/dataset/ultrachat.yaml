# UltraChat's conversations, train_sft and test_sft, rendered by the model's chat template.
source: ultrachat
sampler: shuffled_rows
defer: true
