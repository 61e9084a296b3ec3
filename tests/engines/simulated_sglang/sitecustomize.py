"""Lets SGLang's own scheduler run on the simulated GPU, which runs no compiled kernel.

Python imports this as it starts. SGLang imports its kernel packages whether it calls them or not,
so it gets stand-ins for them. Every other package still sees that they are missing.
"""

import importlib.machinery
import os
import sys
import types
from pathlib import Path

MISSING = {"sgl_kernel", "cutlass", "flashinfer"}


class Names(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return stand_in(f"{cls.__name__}.{name}")


def stand_in(name):
    def call(cls, *_, **__):
        if sys._getframe(1).f_code.co_name.startswith("forward") or name.startswith("sgl_kernel"):
            raise NotImplementedError(f"{name} cannot run on the simulated GPU")
        return cls  # As a decorator, say.

    return Names(name, (), {"__new__": call})


class Module(types.ModuleType):
    __getattr__ = Names.__getattr__


class Finder:
    def find_spec(self, name, *_):
        frame = sys._getframe(1)
        while frame.f_globals["__name__"].startswith(("importlib", "_frozen_importlib")):
            frame = frame.f_back
        if name.partition(".")[0] in MISSING and frame.f_globals["__name__"].startswith("sglang"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return Module(spec.name)

    def exec_module(self, module):
        import torch

        if module.__name__ == "sgl_kernel":  # SGLang 0.5 describes this as it is imported.
            torch.library.define("sgl_kernel::moe_fused_gate", "() -> ()")


def note_what_each_load_copies(folder):
    import simulated_gpu

    import commpool.sglang

    def load(*arguments, load=commpool.sglang.load):
        before = simulated_gpu.count("bytes_to_gpu")
        load(*arguments)
        Path(folder, f"{os.getpid()}.copied").write_text(
            str(simulated_gpu.count("bytes_to_gpu") - before)
        )

    commpool.sglang.load = load


def save_both_models(updater, request):
    """It stands in for one of the few methods that SGLang lets a client call."""
    import torch

    runners = updater.tp_worker.model_runner, updater.draft_worker.draft_worker.draft_runner
    states = [{name: x.cpu() for name, x in each.model.named_parameters()} for each in runners]
    torch.save(states, request["path"])


def prepare():
    """SGLang calls this as a plug-in."""
    import sglang
    import torch
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    def no_compiler(*_, **__):
        raise RuntimeError("no compiled kernel can run on the simulated GPU")

    embedding = "srt.layers.vocab_parallel_embedding.VocabParallelEmbedding"
    updater = "srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
    replaced = {
        f"{updater}.save_remote_model": save_both_models,
        "kernels.jit.utils.compile.loader.load_jit": no_compiler,
        "kernels.ops.sampling.argmax": lambda logits, **_: logits.argmax(-1),
        f"{embedding}._use_triton_embedding": lambda *_: False,
        "srt.mem_cache.memory_pool.MHATokenToKVPool._init_kv_copy_and_warmup": lambda *_: None,
        "srt.speculative.draft_utils.DraftBackendFactory._create_backend": lambda *_, **__: None,
    }
    if sglang.__version__.startswith("0.5"):
        operation = "srt.layers.utils.multi_platform.MultiPlatformOp"
        replaced = {
            "jit_kernel.utils.load_jit": no_compiler,
            "jit_kernel.clamp_position.clamp_position_cuda": lambda n: (n - 1).clamp(0).long(),
            f"{operation}.dispatch_forward": lambda self: self.forward_native,
        }
    for name, function in replaced.items():
        HookRegistry.register(f"sglang.{name}", function, HookType.REPLACE)
    # The loop has a stream of its own, and counts on the work of the start-up being done by then.
    loop = "sglang.srt.managers.scheduler.Scheduler.run_event_loop"
    HookRegistry.register(loop, lambda _: torch.cuda.synchronize(), HookType.BEFORE)
    if folder := os.environ.get("NOTE_COPIES_IN"):
        note_what_each_load_copies(folder)


sys.meta_path.append(Finder())
