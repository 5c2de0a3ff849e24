# Read from one object store and write to another, on a running Ray cluster.
inputs:
  - s3://raw-text/web/
  - s3://raw-text/books/part-*.parquet
output: s3://tokens/smollm2
tokenizer: HuggingFaceTB/SmolLM2-135M
ray_address: auto

# The inputs use the usual AWS variables, profile or role. The output has its own endpoint and key.
output_storage_options:
  endpoint_url: ${TOKENS_ENDPOINT}
  key: ${TOKENS_KEY}
  secret: ${TOKENS_SECRET}
