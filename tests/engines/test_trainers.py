"""Scripts that never name commpool, under the trainers' own code, with and without --auto."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tokenizers
import transformers
from engine_setup import small_model

from harness import Daemon, run, simulate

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
