# Rows of exactly 2,048 tokens with an attention mask. Longer documents continue in the next row.
inputs: corpus/
output: tokens/padded
tokenizer: EleutherAI/pythia-70m
pad_to: 2048
