"""Peer: datatrove, one task per core, no shuffle.

python -m benchmarks.peers.datatrove_tokenize CORPUS OUTPUT TOKENIZER_JSON
"""

import os
import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import ParquetReader
from datatrove.pipeline.tokens import DocumentTokenizer

if __name__ == "__main__":
    corpus, output, tokenizer = sys.argv[1:]
    steps = [
        ParquetReader(corpus, read_metadata=False),
        DocumentTokenizer(
            output,
            tokenizer_name_or_path=tokenizer,
            eos_token="<|end_of_text|>",
            shuffle_documents=False,
            batch_size=1000,
        ),
    ]
    LocalPipelineExecutor(steps, tasks=len(os.sched_getaffinity(0)), logging_dir=f"{output}/logs").run()
