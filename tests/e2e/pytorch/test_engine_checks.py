"""What the engines' plug-ins check of a version and of a release. No engine is needed."""

import pytest
import torch
from torch import nn

import commpool
from commpool.torch._engines.needs import Needs
from commpool.torch._engines.parameters import Marks, checkpoint_parameters
from commpool.torch._engines.release import Release

FP8 = torch.float8_e4m3fn
FUSED = {"kv_proj": ["k_proj", "v_proj"]}
PLAIN = ["layers.0.k_proj.weight", "layers.0.v_proj.weight", "layers.0.A_log", "embed.weight"]
SCALES = ["layers.0.k_proj.weight_scale", "layers.0.v_proj.weight_scale"]


class Version(dict):
    version = 1


def parameter(dtype=torch.float32, **attributes):
    made = nn.Parameter(torch.zeros(4, 4, dtype=dtype), requires_grad=False)
    vars(made).update(attributes)
    return made


def model(narrow=False):
    """Named as an engine does, with a tied head."""
    top, layer = nn.Module(), nn.Module()
    top.layers, top.embed, top.head = nn.ModuleList([layer]), nn.Module(), nn.Module()
    top.embed.weight = top.head.weight = parameter()
    layer.A_log, layer.k_scale, layer.kv_proj = parameter(), parameter(), nn.Module()
    layer.kv_proj.weight = parameter(FP8 if narrow else torch.float32)
    if narrow:
        layer.kv_proj.quant_method = object()
        layer.kv_proj.weight_scale = parameter(weight_loader=print)
        layer.kv_proj.workspace = parameter()
    return top


def check(names, narrow=False, quantized=False, dtype=torch.float32):
    engine = model(narrow)
    needs = Needs(engine, checkpoint_parameters(engine, quantized), FUSED, quantized)
    dtypes = {name: dtype if name.endswith("proj.weight") else torch.float32 for name in names}
    return needs.check(Version({name: torch.zeros(1, dtype=each) for name, each in dtypes.items()}))


@pytest.mark.parametrize("gone", PLAIN)
def test_a_missing_tensor_is_named_whatever_it_is_called(gone):
    with pytest.raises(commpool.InvalidArgument, match=f"lacks '{gone}'$"):
        check([name for name in PLAIN if name != gone])


def test_either_name_of_a_tied_parameter_will_do():
    assert check([*PLAIN[:-1], "head.weight"])


def test_a_missing_part_of_a_fused_parameter_is_named_if_the_engine_renames_tensors():
    with pytest.raises(commpool.InvalidArgument, match=r"lacks 'text\.layers\.0\.k_proj\.weight'"):
        check([f"text.{name}" for name in PLAIN[1:]] + ["vision.weight"])


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "module._orig_mod.", "actor.model."])
def test_a_wrappers_prefix_is_taken_off(prefix):
    assert check([prefix + name for name in PLAIN]) == {name: prefix + name for name in PLAIN}


def test_an_adapter_is_not_taken_for_the_weights():
    with pytest.raises(commpool.InvalidArgument, match="LoRA adapter"):
        check([*PLAIN, "layers.0.k_proj.lora_A.weight"])


@pytest.mark.parametrize(
    "names", [PLAIN, PLAIN + SCALES, [f"a.{x}" for x in PLAIN + SCALES] + ["b"]]
)
def test_floats_are_refused_if_the_checkpoint_is_quantized(names):
    with pytest.raises(commpool.InvalidArgument, match=r"plain floats for '\S*k_proj\.weight'"):
        check(names, narrow=True, quantized=True)


def test_scales_are_needed_unless_the_engine_quantizes_as_it_loads():
    assert check(PLAIN, narrow=True)
    assert check(PLAIN + SCALES, narrow=True, quantized=True, dtype=FP8)
    with pytest.raises(commpool.InvalidArgument, match=r"lacks '\S*k_proj\.weight_scale'"):
        check(PLAIN, narrow=True, quantized=True, dtype=FP8)


@pytest.mark.parametrize("dtype", [FP8, torch.bfloat16, torch.float32, torch.int8, torch.int32])
def test_marks_tell_what_was_written_whatever_the_values(dtype):
    limits = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
    values = {"least": limits.min, "most": limits.max, "zero": 0, "minus one": -1}
    parameters = {name: parameter(dtype).T for name in [*values, "untouched"]}
    marks = Marks(parameters)
    for name, value in values.items():
        parameters[name].copy_(torch.full((4, 4), value, dtype=torch.float64))
    assert marks.left() == {"untouched"}


@pytest.mark.parametrize("version", ["0.30.1", "0.240.0", "1.0.0rc1", "0.1.dev7+g12ab"])
def test_a_release_that_is_not_listed_starts_with_a_warning(version):
    with pytest.warns(RuntimeWarning, match="tested with vLLM 0.24 and 0.36"):
        Release("vLLM", version, ("0.24", "0.36"))


@pytest.mark.filterwarnings("error")
def test_a_listed_release_is_silent_and_an_older_one_is_refused():
    Release("vLLM", "0.36.1+cu130", ("0.24", "0.36"))
    with pytest.raises(commpool.Unsupported, match=r"0\.24 or later"):
        Release("vLLM", "0.9.2", ("0.24", "0.36"))
