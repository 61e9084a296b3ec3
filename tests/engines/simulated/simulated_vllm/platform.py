"""vLLM's CUDA platform, less what needs compiled kernels."""

import os
import sys

_flags = sys.getdlopenflags()
sys.setdlopenflags(os.RTLD_LAZY)  # Its extension names functions that the simulated driver lacks.
from vllm.platforms.cuda import NvmlCudaPlatform  # noqa: E402

sys.setdlopenflags(_flags)


class Platform(NvmlCudaPlatform):
    # Inductor makes device code. Dynamo still traces the model, and vLLM still splits the graph.
    simple_compile_backend = "eager"

    @classmethod
    def get_attn_backend_cls(cls, *_, **__):
        return "simulated_vllm.attention.Backend"

    @classmethod
    def get_default_ir_op_priority(cls, *_):
        from vllm.config.kernel import IrOpPriorityConfig

        return IrOpPriorityConfig.with_default(["native"])

    @classmethod
    def get_punica_wrapper(cls):
        return "vllm.lora.punica_wrapper.punica_cpu.PunicaWrapperCPU"  # LoRA in plain torch.

    @classmethod
    def is_arch_support_pdl(cls):
        return False

    @classmethod
    def is_pin_memory_available(cls):
        return False  # An interpreted kernel cannot read the host's memory by a GPU's address.

    @classmethod
    def use_custom_allreduce(cls):
        return False

    @classmethod
    def check_and_update_config(cls, vllm_config):
        super().check_and_update_config(vllm_config)
        vllm_config.compilation_config.custom_ops = ["none"]
        if hasattr(vllm_config.kernel_config, "enable_jit_warmup"):  # It compiles Triton's kernels.
            vllm_config.kernel_config.enable_jit_warmup = False
