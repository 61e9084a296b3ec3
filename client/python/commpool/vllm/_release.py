"""Which vLLM this is. Importing this fails if it is not one that the plug-in is tested with."""

import vllm

from commpool.torch._engines.release import Release

_release = Release("vLLM", vllm.__version__.partition("+")[0], ("0.24", "0.36"))
IS_OLD = _release.series == "0.24"
require = _release.require
