# `make demo` writes the sample and runs this. Paths are relative to the working directory.
inputs: .cache/sample
output: demo-output
tokenizer: HuggingFaceTB/SmolLM2-135M
executor: ray
