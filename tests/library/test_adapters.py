"""peft's LoRA on our layers."""

import copy

import pytest
import torch

import mxfp4mm
from mxfp4mm.models.conversion.marker import modes_in

from ..support.models import TOKENS, assert_near, logits, small, transformers, with_rounded

peft = pytest.importorskip("peft")


def _adapted(model, **options):
    """With an adapter that changes the logits."""
    torch.manual_seed(0)
    options = {"target_modules": "all-linear", "init_lora_weights": False, "lora_alpha": 2} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options))


def _twins(kind, folder):
    """Our model, and transformers' own with the same values."""
    small(kind).save_pretrained(folder)
    ours = mxfp4mm.from_pretrained(folder, experts_only=False)
    return ours, with_rounded(small(kind), modes_in(ours))


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_an_adapter_gets_the_dense_models_gradients(kind, tmp_path, device):
    gradients = []
    for model in _twins(kind, tmp_path):
        model = _adapted(model, target_modules=["q_proj", "o_proj"]).to(device)
        model(TOKENS.to(device), labels=TOKENS.to(device)).loss.backward()
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]))
    assert (gradients[0] - gradients[1]).norm() <= 0.04 * gradients[1].norm()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_oss", "qwen3_moe", "mixtral"])
def test_the_trainer_trains_an_adapter_that_opens_again(kind, tmp_path):
    base, dense = _twins(kind, tmp_path / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear"))
    before, frozen = model(TOKENS, labels=TOKENS).loss, copy.deepcopy(dict(model.named_buffers()))
    arguments = transformers.TrainingArguments(
        tmp_path / "run", max_steps=8, learning_rate=1e-2, gradient_checkpointing=True, bf16=True, use_cpu=True
    )
    transformers.Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in TOKENS]).train()
    assert model.eval()(TOKENS, labels=TOKENS).loss < 0.97 * before
    assert all(torch.equal(buffer, frozen[name]) for name, buffer in model.named_buffers())

    model.save_pretrained(tmp_path / "adapter")
    assert_near(mxfp4mm.from_pretrained(tmp_path / "adapter", experts_only=False), logits(model))
    assert_near(peft.PeftModel.from_pretrained(dense, tmp_path / "adapter"), logits(model), 0.03)


def _gradients(model):
    model(TOKENS, labels=TOKENS).loss.backward()
    return torch.cat([p.grad.flatten().float() for p in model.parameters() if p.requires_grad])


@pytest.mark.parametrize("autocast", [False, True])
def test_a_model_prepared_as_for_bitsandbytes_trains(tmp_path, autocast):
    with torch.autocast("cpu", enabled=autocast):
        ours, theirs = (
            _gradients(_adapted(peft.prepare_model_for_kbit_training(x))) for x in _twins("llama", tmp_path)
        )
    assert (ours - theirs).norm() <= 0.04 * theirs.norm()


_TARGETS = {"target_modules": ["q_proj", "down_proj"]}
_OTHER_OPTIONS = {
    "DoRA": lambda: peft.LoraConfig(**_TARGETS, use_dora=True),
    "rsLoRA": lambda: peft.LoraConfig(**_TARGETS, use_rslora=True, lora_bias=True, bias="all"),
    "PiSSA": lambda: peft.LoraConfig(**_TARGETS, init_lora_weights="pissa"),
    "OLoRA": lambda: peft.LoraConfig(**_TARGETS, init_lora_weights="olora"),
    "modules_to_save": lambda: peft.LoraConfig(**_TARGETS, modules_to_save=["up_proj"]),
    "layer_replication": lambda: peft.LoraConfig(**_TARGETS, layer_replication=[[0, 2], [1, 2]]),
    "IA3": lambda: peft.IA3Config(**_TARGETS, feedforward_modules=["down_proj"]),
    "LoHa": lambda: peft.LoHaConfig(**_TARGETS),
    "OFT": lambda: peft.OFTConfig(**_TARGETS),
    "VeRA": lambda: peft.VeraConfig(**_TARGETS),
}


@pytest.mark.parametrize("option", _OTHER_OPTIONS)
def test_pefts_other_options_train_as_on_the_dense_model_or_name_the_layer(tmp_path, option):
    def gradients(model):
        torch.manual_seed(0)
        return _gradients(peft.get_peft_model(model, _OTHER_OPTIONS[option]()))

    ours, dense = _twins("llama", tmp_path)
    if option in ("PiSSA", "OLoRA", "modules_to_save"):  # They change the layer's weight.
        with pytest.raises(RuntimeError, match=r"layers\.0\.\w+\.\w+_proj holds MXFP4"):
            gradients(ours)
    else:
        wanted = gradients(dense)
        assert (gradients(ours) - wanted).norm() <= 0.05 * wanted.norm()


def test_an_adapter_for_a_longer_vocabulary_opens(tmp_path):
    model = _twins("llama", tmp_path / "base")[0]
    model.resize_token_embeddings(130)
    (model := _adapted(model)).save_pretrained(tmp_path / "adapter")
    assert_near(mxfp4mm.from_pretrained(tmp_path / "adapter"), logits(model))


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_names_the_way_to_dense_layers(safe_merge, tmp_path):
    model = _adapted(_twins("llama", tmp_path)[0])
    adapted = logits(model)
    with pytest.raises(RuntimeError, match=r"layers\.0\.self_attn\.q_proj .* mxfp4mm\.widen"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert torch.equal(logits(model), adapted)
    merged = mxfp4mm.widen(model).merge_and_unload(safe_merge=safe_merge)
    merged.save_pretrained(tmp_path / "merged")
    assert_near(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), adapted)


def test_unloading_gives_the_base_model(tmp_path):
    base = _twins("llama", tmp_path)[0]
    before = logits(base)
    assert torch.equal(logits(_adapted(base).unload()), before)


def test_convert_leaves_an_adapter_dense_and_trainable():
    model = mxfp4mm.convert(_adapted(small("llama")), skip="lm_head", activation_bits=16)
    names = model.config.quantization_config["activation_bits"]
    assert_near(model, logits(_adapted(with_rounded(small("llama"), names))))
    assert sum(parameter.requires_grad for parameter in model.parameters()) == 2 * len(names) == 28


def test_an_adapter_for_experts_is_refused_by_name(tmp_path):
    _twins("gpt_oss", tmp_path / "base")
    dense = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    adapted = _adapted(dense, target_modules=["q_proj"], target_parameters=["mlp.experts.down_proj"])
    adapted.save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match=r"mlp\.experts\.lora_A.* experts are frozen"):
        mxfp4mm.from_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match=r"mlp\.experts\.lora_A.* experts are frozen"):
        peft.PeftModel.from_pretrained(mxfp4mm.from_pretrained(tmp_path / "base"), tmp_path / "adapter")
    with pytest.raises(ValueError, match=r"mlp\.experts.*merge it first"):
        mxfp4mm.convert(adapted, experts_only=True)
