"""The rules on loads, with ``load_state_dict`` and ``from_pretrained`` followed."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import lightning_nndebug as nnd
from lightning_nndebug.checks.loading.ledger import LEDGER, Ledger
from lightning_nndebug.checks.loading.rules import Loads
from lightning_nndebug.integrations.lightning.driver import driver_of
from lightning_nndebug.tools.run.loads import follow_from_pretrained, follow_load_state_dict
from tests.support import Classifier, alarms, fit, loader, make_trainer, rules


@pytest.fixture(autouse=True)
def followed(monkeypatch):
    monkeypatch.setattr(nn.Module, "load_state_dict", nn.Module.load_state_dict)
    monkeypatch.setattr(Loads, "are_followed", False)
    for name, value in vars(Ledger()).items():
        monkeypatch.setattr(LEDGER, name, value)
    follow_load_state_dict()


def network():
    net = nn.Sequential()
    net.backbone = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU())
    net.head = nn.Linear(32, 3)
    return net


def pretrained(prefix=""):
    torch.manual_seed(7)
    weights = {prefix + key: value for key, value in network().state_dict().items()}
    torch.manual_seed(8)
    return weights


def initialise(module):
    if isinstance(module, nn.Linear):
        nn.init.xavier_normal_(module.weight)


def checked(net, **options):
    trainer = fit(Classifier(net), callbacks=[nnd.CheckpointCheck()], max_steps=2, **options)
    assert {"weights-not-loaded", "weights-reinitialised"} <= set(
        driver_of(trainer).summary.checked
    )
    return trainer


@pytest.mark.parametrize(
    ("checkpoint", "fix"),
    [
        (lambda: pretrained("module."), "Remove 'module.' from its keys."),
        (lambda: {k[9:]: v for k, v in pretrained().items() if "back" in k}, "Put 'backbone.'"),
        (lambda: {"encoder" + k[8:]: v for k, v in pretrained().items() if "back" in k},
         "Replace 'encoder.' with 'backbone.'"),
        (lambda: {"state_dict": pretrained(), "epoch": 3}, 'under a key such as "state_dict"'),
        (dict, "filters its keys"),
    ],
)  # fmt: skip
def test_a_load_that_matched_nothing_is_named_with_the_way_to_match(checkpoint, fix):
    net = network()
    net.load_state_dict(checkpoint(), strict=False)

    (found,) = alarms(checked(net))

    assert (found.rule, found.where, found.step) == ("weights-not-loaded", "net", 0)
    assert "load_state_dict (test_loading.py:" in found.message and fix in found.fix


def test_a_load_through_a_wrapper_is_seen():
    net = network()
    nn.DataParallel(net).load_state_dict(pretrained(), strict=False)

    assert "Put 'module.' before" in alarms(checked(net))[0].fix


@pytest.mark.parametrize(
    "again", [initialise, lambda m: hasattr(m, "bias") and m.weight.data.zero_()]
)
def test_a_backbone_that_is_initialised_after_loading_is_named(again):
    net = network()
    net.backbone.load_state_dict({k[9:]: v for k, v in pretrained().items() if "back" in k})
    net.apply(again)

    (found,) = alarms(checked(net))

    assert (found.rule, found.where) == ("weights-reinitialised", "net.backbone")
    assert "2 of its 2 weight matrices" in found.message


def retry_without_the_prefix(net):
    net.load_state_dict(pretrained("module."), strict=False)
    net.load_state_dict(pretrained())


def try_each_prefix(net):
    for prefix in ("", "module."):
        net.load_state_dict(pretrained(prefix), strict=False)


def load_without_the_head(net):
    net.load_state_dict({k: v for k, v in pretrained().items() if "head" not in k}, strict=False)


def miss_in_another_model(net):
    network().load_state_dict(pretrained("module."), strict=False)


def initialise_before_loading(net):
    net.apply(initialise).load_state_dict(pretrained())


def after_loading(change):
    def prepare(net):
        net.load_state_dict(pretrained())
        with torch.no_grad():
            change(net)

    return prepare


def pruned(net):
    for layer in net.backbone[::2]:
        prune.remove(prune.l1_unstructured(layer, "weight", 0.9), "weight")


def transposed_in_memory(net):
    for layer in net.backbone[::2]:
        layer.weight.data = layer.weight.data.T.contiguous().T


@pytest.mark.parametrize(
    "prepare",
    [
        retry_without_the_prefix,
        try_each_prefix,
        load_without_the_head,
        miss_in_another_model,
        initialise_before_loading,
        after_loading(lambda net: net.head.reset_parameters()),
        after_loading(lambda net: setattr(net, "head", nn.Linear(32, 5))),
        after_loading(lambda net: net.bfloat16().float()),
        after_loading(
            lambda net: [p.mul_(0.4).add_(0.02 * torch.randn_like(p)) for p in net.parameters()]
        ),
        after_loading(pruned),
        after_loading(transposed_in_memory),
    ],
)
def test_the_healthy_look_alikes_are_silent(prepare):
    prepare(net := network())

    assert alarms(checked(net)) == []


def test_a_fit_settles_the_loads_before_it_and_those_within_it_are_not_noted():
    class Target(Classifier):
        def on_train_batch_end(self, *args):
            self.net.load_state_dict(copy.deepcopy(self.net.state_dict()))

    net = network()
    net.load_state_dict(pretrained())
    fit(Target(net), callbacks=[nnd.CheckpointCheck()], max_steps=2)

    assert alarms(checked(net.apply(initialise))) == []


def test_a_model_that_is_only_tested_is_checked_too():
    class Tested(Classifier):
        def test_step(self, batch, index):
            return self(batch[0])

    model, trainer = Tested(network()), make_trainer([nnd.CheckpointCheck()])
    model.load_state_dict(pretrained("model."), strict=False)

    trainer.test(model, loader(), verbose=False)

    assert rules(trainer) == ["weights-not-loaded"]


def test_loading_is_left_as_it_is():
    net, checkpoint = network(), pretrained()
    del checkpoint["head.bias"]
    stream = torch.get_rng_state()

    result = net.load_state_dict(state_dict=checkpoint, strict=False)
    with pytest.raises(RuntimeError, match=r"head\.bias"):
        net.load_state_dict(checkpoint)

    assert result.missing_keys == ["head.bias"] and torch.equal(torch.get_rng_state(), stream)
    held = weakref.ref(net.head.weight), weakref.ref(checkpoint["head.weight"])
    del net, checkpoint
    gc.collect(0)
    assert [each() for each in held] == [None, None]


def test_without_the_command_the_rules_are_idle(monkeypatch):
    monkeypatch.setattr(Loads, "are_followed", False)

    summary = driver_of(fit(Classifier(), callbacks=[nnd.CheckpointCheck()], max_steps=1)).summary

    assert "weights-not-loaded" not in [*summary.checked, *summary.not_checked]


@pytest.mark.slow
class TestPretrained:
    @pytest.fixture(autouse=True)
    def saved(self, monkeypatch):
        from transformers import PreTrainedModel

        from tests.integrations.transformers import support

        monkeypatch.setattr(
            PreTrainedModel, "from_pretrained", vars(PreTrainedModel)["from_pretrained"]
        )
        follow_from_pretrained(PreTrainedModel)
        support.language_model().save_pretrained("base")
        self.support = support

    def load(self, **options):
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained("base", **options)

    def rules(self, model):
        watching = nnd.transformers_callback(callbacks=nnd.CheckpointCheck())
        return rules(self.support.train(model, self.support.sentences(), [watching], max_steps=1))

    def add_prefix(self, file):
        from safetensors.torch import load_file, save_file

        renamed = {f"module.{key}": value.clone() for key, value in load_file(file).items()}
        save_file(renamed, file, {"format": "pt"})

    def test_a_healthy_load_is_silent_and_returns_what_was_asked_for(self):
        model, info = self.load(output_loading_info=True)
        model.resize_token_embeddings(48)

        assert not info["missing_keys"] and self.rules(model) == []

    def test_a_checkpoint_under_other_names_is_named(self):
        self.add_prefix("base/model.safetensors")

        assert self.rules(self.load()) == ["weights-not-loaded"]

    def test_an_initialisation_after_it_is_named_also_under_lora(self):
        from peft import LoraConfig, get_peft_model

        model = self.load()
        torch.manual_seed(5)
        for weight in model.parameters():
            nn.init.normal_(weight, std=0.02)
        model = get_peft_model(model, LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))

        assert self.rules(model) == ["weights-reinitialised"]

    @pytest.mark.parametrize("is_renamed", [False, True])
    def test_an_adapter_under_other_names_is_named(self, is_renamed):
        from peft import PeftModel

        self.support.language_model(lora=True).save_pretrained("adapter")
        if is_renamed:
            self.add_prefix("adapter/adapter_model.safetensors")

        model = PeftModel.from_pretrained(self.load(), "adapter", is_trainable=True)

        assert self.rules(model) == ["weights-not-loaded"] * is_renamed
