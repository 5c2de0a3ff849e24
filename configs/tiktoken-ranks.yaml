# A ranks file with its split pattern, here Llama 3's. Special tokens in a list take the ids after the last rank.
# Meta's own files need no config: `-t tokenizer.model` is enough for them.
inputs: corpus/
output: tokens/llama3
tokenizer:
  ranks: tokenizer.model
  pattern: |-
    (?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+
  special_tokens: ["<|begin_of_text|>", "<|end_of_text|>"]
bos: "<|begin_of_text|>"
