"""Plug-ins that let vLLM's own GPU worker run on the simulated GPU, which runs no compiled kernel.

Attention is plain torch, Triton's interpreter runs vLLM's other kernels, and what Dynamo traces is
not given to Inductor. The scheduler, the model runner, the loader and the sampler are vLLM's own.
"""

import functools
import os


def platform():
    return "simulated_vllm.platform.Platform"


@functools.cache
def prepare():
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
    from vllm.v1.sample.ops import topk_topp_sampler
    from vllm.v1.worker import gpu_worker

    from simulated_vllm import experts, notes, pointers, sampling

    experts.replace_the_kernels()
    pointers.let_the_interpreter_follow_them()
    sampling.use_large_blocks()
    topk_topp_sampler.HAS_TRITON = False  # That kernel asks about its compiled form.
    gpu_worker.kernel_warmup = lambda *_: None
    # It has a plain path beside the compiled one.
    VocabParallelEmbedding.use_fused_embedding = property(lambda _: False, lambda *_: None)
    if path := os.environ.get("NOTE_STEPS_IN"):
        notes.keep_in(path)
