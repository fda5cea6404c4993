"""Write Wan2.1 T2V 1.3B with random weights, in the published files: `python -m benchmarks.full_size FOLDER`.

It takes 17 GB. flan-T5's tokenizer stands in for umT5's. The video is noise, but time and memory are the real model's.
"""

import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks.weights import write_wan
from jaxcp_models.encoders.t5 import T5Config

if __name__ == "__main__":
    tokenizer = Path(hf_hub_download("google/flan-t5-small", "tokenizer.json")).read_bytes()
    write_wan(Path(sys.argv[1]), T5Config(), tokenizer)
