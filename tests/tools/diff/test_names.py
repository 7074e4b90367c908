import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from safetensors.torch import save_model
from torch import nn

from lightning_nndebug.errors import InputError
from lightning_nndebug.tools.diff import diff


def state(names):
    """Tensors valued by position, so that a wrong pairing shows as a change."""
    return {name: torch.tensor(float(at)) for at, name in enumerate(names.split())}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("a.w b.w", "module.a.w module.b.w"),
        ("a.w b.w", "_orig_mod.a._checkpoint_wrapped_module.w _orig_mod.b.w"),
        ("module.a.w module.b.w", "base_model.model.a.w base_model.model.b.w"),
        ("model.a.w head.w", "model.model.a.w model.head.w"),
        ("w model.w", "model.w model.model.w"),
        ("a.w head.w", "model.a.w head.w"),
        ("0.w 1.w", "backbone.0.w backbone.1.w"),
        ("a.w _orig_mod.a.w", "a.w _orig_mod.a.w"),
    ],
)
def test_wrappers_are_matched_in_both_directions(before, after):
    for result in diff(state(before), state(after)), diff(state(after), state(before)):
        assert result.same
        assert len(result.compared) == 2


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("a.w", "b.w", "no tensor name in common"),
        ("encoder.0.w", "decoder.0.w", "no tensor name in common"),
        ("a.w", "my_a.w", "no tensor name in common"),
        ("0.w 1.w", "head.0.w", "no tensor name in common"),
        ("0.w", "student.0.w teacher.0.w", "more than one way"),
        ("0.w", "model.0.w net.0.w", "more than one way"),
    ],
)
def test_names_are_not_guessed(before, after, message):
    with pytest.raises(InputError, match=message):
        diff(state(before), state(after))


def test_a_prefix_chooses_between_submodules():
    before, after = state("0.w"), state("student.0.w teacher.0.w")

    assert diff(before, after, after_prefix="student").same
    assert diff(before, after, after_prefix="teacher.").largest.largest_change == 1
    with pytest.raises(InputError, match="no tensor under 'stud'"):
        diff(before, after, after_prefix="stud")


def test_a_tied_tensor_stored_once_is_not_missing(tmp_path):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    model[1].weight = model[0].weight
    save_model(model, tmp_path / "tied.safetensors")
    torch.save(model.state_dict(), tmp_path / "tied.pt")

    result = diff(tmp_path / "tied.pt", tmp_path / "tied.safetensors")

    assert result.same
    assert result.tied == ("1.weight",)
    model[1].weight = nn.Parameter(model[0].weight.clone())
    assert [t.name for t in diff(model, tmp_path / "tied.safetensors").missing] == ["1.weight"]


@pytest.mark.parametrize(
    ("config", "adapter", "count"),
    [
        (LoraConfig(target_modules=["0", "1"], modules_to_save=["2"]), "default", 6),
        (LoraConfig(target_modules=["1"], use_dora=True), "default", 3),
        (LoraConfig(target_modules=["1"]), "french", 2),
        (IA3Config(target_modules=["1"], feedforward_modules=[]), "default", 1),
    ],
)
def test_an_adapter_folder_against_the_full_checkpoint(tmp_path, config, adapter, count):
    base = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 2))
    model = get_peft_model(base, config, adapter_name=adapter)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    (folder,) = (file.parent for file in tmp_path.rglob("adapter_config.json"))
    wrapped = nn.ModuleDict({"model": model})
    assert diff(folder, wrapped).same
    assert diff(nn.ModuleDict({"encoder": model}), folder).same

    for parameter in model.parameters():
        parameter.data += parameter.requires_grad
    torch.save({"state_dict": wrapped.state_dict()}, tmp_path / "last.ckpt")
    result = diff(folder, tmp_path / "last.ckpt")

    assert len(result.changed) == len(result.tensors) == count
    assert len(result.outside_adapter) == len(model.state_dict()) - count


def test_a_base_model_against_itself_with_an_adapter():
    base = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    before = base.state_dict()

    result = diff(before, get_peft_model(base, LoraConfig(target_modules=["0"])))

    assert (len(result.unchanged), len(result.added), result.missing) == (4, 2, [])
