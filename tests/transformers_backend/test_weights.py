"""Published files that are quantized, incomplete or spelled otherwise."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.checkpoint.references import tensors_in
from tests.transformers_backend import tiny
from trainer.backends.transformers.weights import LibraryWeights
from trainer.config.compose import compose
from trainer.errors import InputError
from trainer.export.command import export
from trainer.training.describe import describe

BLOCK = 24  # it divides none of the matrices


def rewritten(source, folder, change, **settings):
    shutil.copytree(source, folder)
    save_file(change(tensors_in(source)), folder / "model.safetensors", {"format": "pt"})
    given = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(given | settings))
    return folder


def loaded(folder):
    config = compose(
        [f"model.pretrained={folder}", "model.backend=transformers", "data.seq_len=20"]
    )
    model = describe(config)
    weights = LibraryWeights(config.model, model)
    return {name: weights(param, param.shard()) for name, param in model.params.items()}


def in_fp8(name, tensor):
    """The published tensors, and the numbers that they stand for."""
    if not name.endswith("proj.weight"):
        return {name: tensor}, tensor
    scales = 2.0 ** torch.randint(-9, -5, [-(-size // BLOCK) for size in tensor.shape])
    each = torch.kron(scales, torch.ones(BLOCK, BLOCK))[: len(tensor), : tensor.shape[1]]
    codes = (tensor / each).to(torch.float8_e4m3fn)
    if "o_proj" in name:  # the same powers of two, as exponents
        scales = (scales.log2() + 127).to(torch.uint8)
    return {name: codes, f"{name}_scale_inv": scales}, (codes.float() * each).bfloat16()


def in_mxfp4(name, tensor):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: tensor}, tensor
    experts, inputs, outputs = tensor.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(118, 123, blocks.shape[:-1], dtype=torch.uint8)
    published = {f"{name}_blocks": blocks, f"{name}_scales": scales}
    return published, convert_moe_packed_tensors(blocks, scales)


@pytest.mark.parametrize(
    ("kind", "quantize", "settings"),
    [
        ("deepseek_v3", in_fp8, {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}),
        ("gpt_oss", in_mxfp4, {"quant_method": "mxfp4"}),
    ],
)
def test_a_quantized_model_is_exported_as_the_numbers_that_it_stands_for(
    train, published, tmp_path, capsys, kind, quantize, settings
):
    plain = published(kind, hidden_size=64)
    pairs = {name: quantize(name, tensor) for name, tensor in tensors_in(plain).items()}
    files = {name: tensor for tensors, _ in pairs.values() for name, tensor in tensors.items()}
    assert len(files) > len(pairs)
    source = rewritten(plain, tmp_path / "source", lambda _: files, quantization_config=settings)
    run = [f"model.pretrained={source}", *tiny.documents(tmp_path), "mesh.pp=2", "train.steps=1"]
    losses = train(tmp_path / "run", *run, "optim.lr=0")
    export(tmp_path / "run", tmp_path / "out")
    assert "was quantized. The export is not" in capsys.readouterr().out
    exported = tensors_in(tmp_path / "out")
    assert exported.keys() == pairs.keys()
    assert all(exported[name].equal(numbers) for name, (_, numbers) in pairs.items())
    wanted = tiny.sgd(tiny.load(tmp_path / "out"), tmp_path / "run", 1)
    assert losses == pytest.approx(wanted, abs=1e-5)


def test_names_without_the_prefix_and_a_tied_copy_read_the_same(published, tmp_path):
    def respell(tensors):
        head = {"lm_head.weight": tensors["transformer.word_embeddings.weight"].clone()}
        return {name.removeprefix("transformer."): t for name, t in tensors.items()} | head

    clean = loaded(published("bloom"))
    other = loaded(rewritten(published("bloom"), tmp_path / "source", respell))
    assert all(other[name].equal(tensor) for name, tensor in clean.items())


NORM, EXPERT = "model.norm.weight", "model.layers.1.block_sparse_moe.experts.7.w2.weight"


@pytest.mark.parametrize(
    ("change", "settings", "told"),
    [
        (lambda t: {n: x for n, x in t.items() if n != NORM}, {}, f"has no tensor {NORM}"),
        (lambda t: t | {NORM: t[NORM][1:]}, {}, f"has {NORM} of shape"),
        (lambda t: {n: x for n, x in t.items() if n != EXPERT}, {}, "down_proj of shape .7,"),
        (lambda t: t | {EXPERT: t[EXPERT][1:]}, {}, "do not fit together"),
        (lambda t: t | {NORM: t[NORM].to(torch.float8_e4m3fn)}, {}, "with no scales"),
        (lambda t: t | {"model.layers.0.inner_norm.weight": t[NORM] + 1}, {}, "have no place"),
        (dict, {"tie_word_embeddings": True}, "its head is not its embedding"),
    ],
)
def test_files_that_do_not_hold_the_model_are_refused(published, tmp_path, change, settings, told):
    with pytest.raises(InputError, match=told):
        loaded(rewritten(published("mixtral"), tmp_path / "source", change, **settings))


def test_a_wrapper_that_does_not_say_so_is_tied_as_its_text_model(published, tmp_path):
    source = rewritten(published("mistral3", tie_word_embeddings=False), tmp_path / "a", dict)
    settings = json.loads((source / "config.json").read_text())
    del settings["tie_word_embeddings"]
    (source / "config.json").write_text(json.dumps(settings | {"gradient_checkpointing": True}))
    assert loaded(source)["lm_head.weight"].equal(tiny.load(source).lm_head.weight)


def test_tensors_without_a_place_and_absent_buffers_are_told(published, tmp_path):
    def change(tensors):
        kept = {name: t for name, t in tensors.items() if "correction_bias" not in name}
        return kept | {"model.layers.61.enorm.weight": torch.ones(3)}

    source = rewritten(published("deepseek_v3"), tmp_path / "source", change)
    config = compose([f"model.pretrained={source}", "data.seq_len=20"])
    unused, absent = LibraryWeights(config.model, describe(config)).notices()
    assert "model.layers.61.enorm.weight" in unused and "e_score_correction_bias" in absent


def test_an_export_refuses_a_source_whose_frozen_tensors_changed(train, published, tmp_path):
    remote = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    source = rewritten(published("deepseek_v3"), tmp_path / "source", dict, auto_map=remote)
    run = [f"model.pretrained={source}", *tiny.documents(tmp_path), "mesh.pp=2", "train.steps=1"]
    train(tmp_path / "run", *run)
    export(tmp_path / "run", tmp_path / "out")
    assert "auto_map" not in (tmp_path / "out/config.json").read_text()
    changed = {n: t + ("correction_bias" in n) for n, t in tensors_in(source).items()}
    save_file(changed, source / "model.safetensors")
    with pytest.raises(InputError, match="e_score_correction_bias has changed"):
        export(tmp_path / "run", tmp_path / "again")
