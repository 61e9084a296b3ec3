"""TRL's supervised fine-tuning, with FSDP2."""

import datasets
import triton.language as tl
import trl
from triton.language.extra import libdevice

libdevice.expm1 = lambda x: tl.exp(x) - 1  # Triton's interpreter lacks it.

settings = trl.SFTConfig(
    max_steps=5,
    logging_steps=1,
    per_device_train_batch_size=2,
    learning_rate=0.01,
    bf16=False,
    optim="adamw_torch",
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
    fsdp=True,
    fsdp_config={"version": 2},
)
texts = datasets.Dataset.from_dict({"text": [f"{n} and {n + 1}" for n in range(32)]})
trl.SFTTrainer("model", settings, train_dataset=texts).train()
