"""Each worker notes what it does, for a test that cannot reach into its process."""

import json
import multiprocessing
from unittest import mock

import simulated_gpu
import torch
from vllm.compilation.counter import compilation_counter
from vllm.v1.worker.gpu_worker import Worker


def keep_in(path):
    """Appends a line of JSON for each step of the model, and for each update of its weights."""

    def note(worker, **facts):
        with open(path, "a") as notes:
            notes.write(json.dumps({"rank": worker.rank, **facts}) + "\n")

    def execute_model(worker, batch, plain=Worker.execute_model):
        before = simulated_gpu.count("cuGraphLaunch")
        result = plain(worker, batch)
        if batch.total_num_scheduled_tokens:
            one_each = set(batch.num_scheduled_tokens.values()) == {1}
            note(
                worker,
                process=multiprocessing.current_process().name,
                dtype=str(next(worker.get_model().parameters()).dtype),
                traced=compilation_counter.num_graphs_seen > 0,
                decoding=one_each and not batch.scheduled_new_reqs,
                graphs=simulated_gpu.count("cuGraphLaunch") - before,
                cached=sum(request.num_computed_tokens for request in batch.scheduled_new_reqs),
            )
        return result

    def update_weights(worker, *arguments, plain=Worker.update_weights, **options):
        model, before = worker.get_model(), simulated_gpu.count("bytes_to_gpu")
        calls, load = [], model.load_weights  # Not a mock, which would keep the tensors.
        with mock.patch.object(model, "load_weights", lambda x: calls.append(None) or load(x)):
            result = plain(worker, *arguments, **options)
        note(worker, from_host=simulated_gpu.count("bytes_to_gpu") - before, loader=bool(calls))
        return result

    def finish_weight_update(worker, *arguments, plain=Worker.finish_weight_update, **options):
        result = plain(worker, *arguments, **options)
        sums = [0, 0]  # Of the bits of the vectors in bfloat16, and of the matrices.
        for parameter in worker.get_model().parameters():
            if parameter.dtype == torch.bfloat16:
                sums[parameter.dim() > 1] += parameter.view(torch.int16).sum().item()
        note(worker, sums=sums)
        return result

    Worker.execute_model, Worker.finish_weight_update = execute_model, finish_weight_update
    Worker.update_weights = update_weights
