"""Scripts that never name commpool, under the trainers' own code, with and without its flags."""

import contextlib
import json
import re
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
import tokenizers
import transformers
from engine_setup import small_model

import in_step
from harness import COMMPOOLCTL, SUPPORT, Daemon, MiB, run, simulate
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
        """Its losses, its output, and the MiB in use on a card, every so often."""
        folder, used = tmp_path / switch, []
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
        torchrun += ["--standalone", "--local-addr", "127.0.0.1", "--local-ranks-filter", "0"]
        torchrun += ["--tee", "3", *COMMANDS[name]]
        with Daemon(sim=True, env={"HF_HUB_OFFLINE": "1"}) as daemon:
            env = daemon.env | simulate.torch_environment()
            env |= {"COMMPOOL_AUTO": switch, "COMMPOOL_POISON": "1", "HF_HOME": str(folder)}
            job = threads.submit(run, *torchrun, env=env, cwd=folder, timeout=800)
            while wait([job], 0.1).not_done:
                card = json.loads(daemon.ctl("--json", "status"))["cards"][0]
                used.append(card["used_bytes"] // MiB)
        output = job.result().stdout + job.result().stderr
        assert job.result().returncode == 0, output[-9000:]
        return re.findall(r"(?<!_)loss'?: +'?([\d.]+)", output), output, used

    for switch in SWITCHES:
        make_assets(tmp_path / switch)
    with ThreadPoolExecutor(4) as threads:
        (stock, quiet, stock_used), (ours, output, used) = threads.map(train, SWITCHES)
    if name == "torchtitan":  # Its steps 3 to 5 replay a graph, and are all alike.
        steady = statistics.mode(each for each in used if each > max(used) / 2)
        print(f"MiB: stock {max(stock_used)}; commpool {steady}, and {max(used)} at most")
        assert steady < 0.9 * max(stock_used)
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
        env |= in_step.settings(tmp_path / card, 4)
        env["PYTHONPATH"] += f":{SUPPORT}"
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
