"""Scripts that never name commpool, under the trainers' own code, with and without its flags."""

import contextlib
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tokenizers
import transformers
from engine_setup import small_model

from harness import COMMPOOLCTL, SUPPORT, Daemon, run, simulate
from launching import TORCHRUN

pytestmark = pytest.mark.timeout(900)

SWITCHES = "0", "details"
SCRIPTS = Path(__file__).with_name("trainers")
COMMANDS = {
    "torchtitan": ["-m", "torchtitan.train", "--module", "titan_recipe", "--config", "small"],
    "lightning-fsdp2": [SCRIPTS / "lightning_script.py", "fsdp2"],
    "lightning-ddp": [SCRIPTS / "lightning_script.py", "ddp"],
    "trl": [SCRIPTS / "trl_script.py"],
}


def make_assets(folder):
    tokenizer = transformers.ByT5Tokenizer()
    small_model(0, len(tokenizer)).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")

    assets = folder / "tests/assets"  # Where torchtitan's debug recipes look.
    words = {word: index for index, word in enumerate(["<s>", "</s>", *map(str, range(100))])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>"
    ).save_pretrained(assets / "tokenizer")
    (assets / "c4_test").mkdir()
    rows = [{"text": " ".join(map(str, range(start, 100)))} for start in range(50)]
    (assets / "c4_test/data.json").write_text("\n".join(map(json.dumps, rows)))


@pytest.mark.parametrize("name", COMMANDS)
def test_a_trainer_gets_commpool_and_stocks_losses(tmp_path, name):
    def train(switch):
        folder = tmp_path / switch
        env = daemon.env | simulate.torch_environment()
        env |= {"COMMPOOL_AUTO": switch, "COMMPOOL_POISON": "1", "HF_HOME": str(folder)}
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
        torchrun += ["--standalone", "--local-addr", "127.0.0.1", "--local-ranks-filter", "0"]
        done = run(*torchrun, "--tee", "3", *COMMANDS[name], env=env, cwd=folder, timeout=800)
        output = done.stdout + done.stderr
        assert done.returncode == 0, output[-9000:]
        return re.findall(r"(?<!_)loss'?: +'?([\d.]+)", output), output

    for switch in SWITCHES:
        make_assets(tmp_path / switch)
    with Daemon(sim=True, env={"HF_HUB_OFFLINE": "1"}) as daemon, ThreadPoolExecutor() as threads:
        (stock, quiet), (ours, output) = threads.map(train, SWITCHES)
    assert ours == stock
    assert len(set(ours)) == 5, output[-3000:]
    assert "registration" not in quiet
    if name == "lightning-ddp":
        assert "DDP's own buckets are in the pool" in output, output[-3000:]
    else:
        planned, buffers = map(int, re.search(r"plan +(\d+) of (\d+) buffers", output).groups())
        assert planned >= buffers / 3 > 0, output[-3000:]
    assert re.search(r"registration +[\d.]+ MiB", output), output[-3000:]


def test_a_trainer_with_lora_a_generation_and_two_ranks_share_a_card_that_fits_one(tmp_path):
    lora = [sys.executable, SCRIPTS / "lora_script.py"]
    commands = [lora, [*lora, "generate"], [*TORCHRUN, SUPPORT / "unchanged_jobs.py", "sharded"]]

    def outputs(card, *prefix):
        env = {"COMMPOOL_SIM_GPU_BYTES": card, "COMMPOOL_TURNS_SLICE": "0.1", "WAIT": "1"}
        env |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"} | simulate.torch_environment()
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        with (
            Daemon("--gpu-limit", "100%", sim=True, env=env) as daemon,
            contextlib.ExitStack() as stack,
        ):
            jobs = []
            for command in commands:
                env = daemon.env | ({"CUDA_VISIBLE_DEVICES": "0"} if command[:2] == lora else {})
                job = subprocess.Popen(
                    [*prefix, *command], env=env, cwd=tmp_path, text=True, **pipes
                )
                jobs.append(stack.enter_context(job))
                stack.callback(job.terminate)
            for job in jobs:
                assert job.stdout.readline() == "ready\n", job.stderr.read()
            for job in jobs:
                print(file=job.stdin, flush=True)
            said = [job.communicate(timeout=300) for job in jobs]
        assert [job.returncode for job in jobs] == [0, 0, 0], said
        return zip(*said, strict=True)

    expected, _ = outputs("1GiB")
    results, errors = outputs("76MiB", COMMPOOLCTL, "run", "--turns", "--")
    assert results == expected
    assert sum(bool(re.search(r"paused [1-9]", each)) for each in errors) >= 2, errors
