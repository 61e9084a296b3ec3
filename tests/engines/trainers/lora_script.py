"""Hugging Face's Trainer with LoRA, or with the argument `generate`, that model's generation."""

import sys
import time

import peft
import torch
import transformers

import in_step

transformers.set_seed(0)
config = transformers.LlamaConfig(
    vocab_size=4096, hidden_size=512, intermediate_size=2048, num_hidden_layers=2
)
model = transformers.LlamaForCausalLM(config)  # 48 MiB.
rows = torch.randint(4096, (12, 8))

print("ready", flush=True)
sys.stdin.readline()
if sys.argv[1:] == ["generate"]:
    model.cuda()
    for row in rows[:6]:
        print(model.generate(row[None].cuda(), max_new_tokens=4, do_sample=True).tolist())
        time.sleep(0.2)
else:
    model = peft.get_peft_model(model, peft.LoraConfig(lora_dropout=0.1))
    arguments = transformers.TrainingArguments(
        per_device_train_batch_size=2, num_train_epochs=1, save_strategy="no", optim="adamw_torch"
    )
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.remove_callback(transformers.ProgressCallback)
    trainer.train()
    print([p.double().sum().item().hex() for p in model.parameters() if p.requires_grad])
in_step.meet(in_step.END)
