# Llama 3 from Meta's own ranks file. Special tokens in a list take the ids after the last rank.
inputs: corpus/
output: tokens/llama3
tokenizer:
  ranks: tokenizer.model
  pattern: |-
    (?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+
  special_tokens: ["<|begin_of_text|>", "<|end_of_text|>"]
bos: "<|begin_of_text|>"
