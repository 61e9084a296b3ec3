"""torch's tools and modes that wrap or inspect a model. Each trains one and returns the outcome."""

import functools

import torch
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils.flop_counter import FlopCounterMode

from training import batches, bits, device, outcome, plain_steps


def each_step_in(context, model):
    def train(model):
        steps = plain_steps(model, 3)
        for _ in range(3):
            with context(model):
                loss = next(steps)
            yield loss

    return outcome(model, train)


def tracking_memory(model):
    tracker = MemTracker()
    tracker.track_external(model)
    return tracker


def compiling_blocks(model):
    for block in getattr(model, "module", model).blocks:
        block.compile(backend="aot_eager")
    return outcome(model, plain_steps)


def compiling_whole(model):
    return outcome(torch.compile(model, backend="eager"), plain_steps)


def scaling_gradients(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler(device().type)
    for _, tokens in zip(range(3), batches(), strict=False):
        optimizer.zero_grad()
        scaler.scale(model(tokens)).backward()
        scaler.step(optimizer)
        scaler.update()
    return [bits(parameter) for parameter in model.parameters()]


def _in(context):
    return functools.partial(each_step_in, context)


TOOLS = {
    "the profiler": _in(
        lambda _: torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU],
            profile_memory=True,
            record_shapes=True,
        )
    ),
    "the FLOP counter": _in(lambda _: FlopCounterMode(display=False)),
    "CommDebugMode": _in(lambda _: CommDebugMode()),
    "MemTracker": _in(tracking_memory),
    "anomaly detection": _in(lambda _: torch.autograd.set_detect_anomaly(True)),
    "autocast": _in(lambda _: torch.autocast(device().type, torch.bfloat16)),
    "hooks for saved tensors": _in(lambda _: torch.autograd.graph.save_on_cpu()),
    "a default device": _in(lambda _: torch.device("cpu")),
    "GradScaler": scaling_gradients,
    "torch.compile, block by block": compiling_blocks,
    "torch.compile, whole": compiling_whole,
}
