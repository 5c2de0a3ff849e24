"""datatrove's own checker: `FOLDER TOKENIZER_JSON`. It checks each document's last id, and assumes 16 bits."""

import sys

from datatrove.io import get_datafolder
from datatrove.tools.check_dataset import check_dataset

check_dataset(get_datafolder(sys.argv[1]), sys.argv[2], "<|endoftext|>")
