"""What ties commpool.torch to a release of torch."""

import ast
import importlib
import re
import sys
from unittest import mock

import pytest
import torch
from torch.torch_version import TorchVersion

import commpool.torch
from harness import REPO

pytestmark = pytest.mark.oldest

PACKAGE = REPO / "client/python/commpool"


def load_internals_again():
    name = "commpool.torch._internals"
    with mock.patch.dict(sys.modules), mock.patch.object(commpool.torch, "_internals"):
        for loaded in [each for each in sys.modules if each.startswith(name)]:
            del sys.modules[loaded]
        importlib.import_module(name)


def test_an_old_torch_is_told_which_versions_work(monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.9.1+cu128"))
    with pytest.raises(commpool.Unsupported, match=r"torch 2\.11 to 2\.\d+.* torch 2\.9\.1"):
        load_internals_again()


def test_a_newer_torch_is_refused_only_for_a_missing_name(monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("3.0.0a0+git1234"))
    load_internals_again()
    monkeypatch.delattr("torch.distributed.fsdp._fully_shard._fsdp_api.AllGather")
    with pytest.raises(commpool.Unsupported, match=r"torch 2\.11 to .*AllGather"):
        load_internals_again()


def names_in(path):
    """The attributes and imported names that a file uses, and the names that it defines."""
    used, defined = set(), set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute):
            (defined if isinstance(node.ctx, ast.Store) else used).add(node.attr)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                used.update(f"{getattr(node, 'module', '')}.{alias.name}".split("."))
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
    return used, defined


def test_only_one_folder_uses_torchs_private_names():
    files = {path: names_in(path) for path in PACKAGE.rglob("*.py")}
    ours = {"_discardable_parameters", "_place_kernel_tensors"}  # vLLM's, checked by its plug-in.
    ours |= {"_ROLLOUT_REGISTRY", "_execute_method", "_has_server", "_is_lora"}  # verl's.
    ours |= {"_qat_enabled", "_uses_fsdp2_cpu_offload_policy", "_commpool_auto"}
    ours |= {"_native", "_make", "_replace", "_asdict", "_fields"}  # The last are NamedTuple's.
    for path, (_, defined) in files.items():
        ours |= {path.stem, path.parent.name} | (
            defined if path.parent.name != "_internals" else set()
        )
    assert {
        path.parent.name
        for path, (used, _) in files.items()
        if any(re.fullmatch(r"_[^_].*", name) for name in used - ours)
    } == {"_internals"}
