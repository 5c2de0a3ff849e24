"""Peer: datatrove's own checker. It checks each document's last id, and assumes 16-bit ids.

python -m benchmarks.peers.datatrove_check FOLDER TOKENIZER_JSON
"""

import sys

from datatrove.io import get_datafolder
from datatrove.tools.check_dataset import check_dataset

check_dataset(get_datafolder(sys.argv[1]), sys.argv[2], "<|endoftext|>")
