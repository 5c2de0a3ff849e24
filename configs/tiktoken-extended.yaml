# A named tiktoken encoding with more special tokens, one of which the corpus really uses.
inputs: corpus/
output: tokens/cl100k
tokenizer:
  base: cl100k_base
  special_tokens:
    "<|pad|>": 100277
    "<|filename|>": 100278
allow_special: ["<|filename|>"]
