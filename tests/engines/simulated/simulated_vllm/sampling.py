"""Triton's interpreter takes milliseconds for each block, and a real vocabulary makes dozens."""

import triton


class OneBlockForEachRow:
    """Launches vLLM's own sampling kernel, whose choice does not depend on the size of a block."""

    def __init__(self, kernel):
        self._kernel = kernel

    def __getitem__(self, grid):
        rows, blocks = grid

        def launch(best_tokens, stride, best_scores, *arguments, **options):
            best_scores.fill_(float("-inf"))  # The first block of each row wins.
            options["BLOCK_SIZE"] *= triton.next_power_of_2(blocks)
            self._kernel[rows, 1](best_tokens, stride, best_scores, *arguments, **options)

        return launch


def use_large_blocks():
    from vllm.v1.worker.gpu.sample import gumbel

    gumbel._gumbel_sample_kernel = OneBlockForEachRow(gumbel._gumbel_sample_kernel)
