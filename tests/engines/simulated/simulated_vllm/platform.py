"""vLLM's CUDA platform, less what needs compiled kernels."""

import ctypes
import os
import sys

from vllm.platforms.interface import DeviceCapability

_flags = sys.getdlopenflags()
sys.setdlopenflags(os.RTLD_LAZY)  # Its extension names functions that the simulated driver lacks.
from vllm.platforms.cuda import NonNvmlCudaPlatform  # noqa: E402

sys.setdlopenflags(_flags)


class Platform(NonNvmlCudaPlatform):
    # Inductor makes device code. Dynamo still traces the model, and vLLM still splits the graph.
    simple_compile_backend = "eager"

    # vLLM asks NVML for these three, and the simulated one has too little for its binding. To ask
    # CUDA would start it in the front end, and vLLM would then spawn what it forks by default.
    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(9, 0)

    @classmethod
    def get_device_name(cls, device_id=0):
        return f"Simulated GPU {device_id}"

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        card, total_free_used = ctypes.c_void_p(), (ctypes.c_uint64 * 3)()
        assert nvml.nvmlInit_v2() == 0
        assert nvml.nvmlDeviceGetHandleByIndex_v2(device_id, ctypes.byref(card)) == 0
        assert nvml.nvmlDeviceGetMemoryInfo(card, total_free_used) == 0
        return total_free_used[0]

    @classmethod
    def get_attn_backend_cls(cls, *_, **__):
        return "simulated_vllm.attention.Backend"

    @classmethod
    def get_default_ir_op_priority(cls, *_):
        from vllm.config.kernel import IrOpPriorityConfig

        return IrOpPriorityConfig.with_default(["native"])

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
