"""Which vLLM this is. Importing this fails if it is too old."""

import vllm

from commpool.torch._engines.release import Release

require = Release("vLLM", vllm.__version__, ("0.24", "0.36")).require
