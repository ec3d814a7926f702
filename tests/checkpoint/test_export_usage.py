"""Loaded by the lines that `export` prints, an export has the run's loss and ends its turn."""

import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, pipeline

from tests.checkpoint import chats
from tests.checkpoint.chats import END, IM_END, answer, exported, held_out_loss, save_base
from tests.checkpoint.references import tensors_in
from tests.data.samples import chat
from tests.transformers_backend.test_weights import in_mxfp4, rewritten
from trainer.export.command import export
from trainer.nn.quantized import bitsandbytes

LORA = "lora.rank=4"
NF4 = f"{LORA} lora.quantize=nf4"
LIBRARY = "model.backend=transformers"
ANSWER = "No<|im_end|>"
BASES = {
    "chat": {},
    "plain": {"stop": END},
    "unseen": {"stop": END, "edit": chats.forget_chat_tokens},
    "unseen tied": {"stop": END, "edit": chats.forget_chat_tokens, "tie_word_embeddings": True},
}


@pytest.fixture(autouse=True)
def _same_arithmetic_on_every_cpu(monkeypatch):
    """Where a CPU has bf16 instructions, bitsandbytes uses them even if it is asked for fp32."""
    monkeypatch.setattr(bitsandbytes().nn.modules, "has_avx512bf16", lambda: False)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def assert_is_the_run(model, tokenizer, loss):
    assert held_out_loss(model, tokenizer) == pytest.approx(loss, abs=1e-4)
    assert answer(model, tokenizer) == ANSWER


@pytest.mark.parametrize(("kind", "base"), [("llama", "unseen"), ("gemma2", "plain")])
def test_a_whole_model(pool, tmp_path, capsys, kind, base):
    source = save_base(kind, tmp_path / "source", **BASES[base])
    loss = chats.fine_tune(pool, chats.job(tmp_path, source))
    model, tokenizer, _ = exported(capsys, tmp_path / "run", tmp_path / "out")
    assert_is_the_run(model, tokenizer, loss)


@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        ("llama", torch.bfloat16, ""),
        ("gemma2", torch.float16, ""),
        ("mistral3", torch.bfloat16, NF4),
    ],
)
def test_a_run_in_fp32_is_not_rounded_to_its_source(pool, tmp_path, capsys, kind, dtype, options):
    source = save_base(kind, tmp_path / "source", dtype=dtype)
    config = chats.job(tmp_path, source, *options.split(), "train.steps=2", "optim.lr=1e-4")
    loss = chats.fine_tune(pool, config)
    model, tokenizer, _ = exported(capsys, tmp_path / "run", tmp_path / "out", merge=True)
    assert held_out_loss(model, tokenizer) == pytest.approx(loss, abs=1e-5)
    assert type(model).from_pretrained(tmp_path / "out").dtype == torch.float32


@pytest.mark.parametrize(
    ("kind", "base", "options", "has_own_base", "obstacle"),
    [
        ("llama", "chat", LORA, False, None),
        ("llama", "plain", f"{LORA} {LIBRARY}", True, "needs the base in"),
        ("llama", "chat", NF4, False, "4 bits"),
        ("gpt2", "chat", f"{NF4} model.backend=native", False, "4 bits"),
        ("mistral3", "chat", NF4, False, "4 bits"),
        ("gpt2", "chat", f"{NF4} {LIBRARY}", True, "needs the base in"),
        ("mixtral", "chat", LORA, False, "experts"),
        ("mixtral", "chat", NF4, True, "experts"),
        ("gpt_oss", "chat", NF4, True, "experts"),
        ("llama", "unseen", f"{NF4} mesh.tp=2", True, "token tables"),
        ("llama", "unseen tied", f"{LORA} {LIBRARY} mesh.pp=2", True, "token tables"),
    ],
)
def test_lora(pool, tmp_path, capsys, kind, base, options, has_own_base, obstacle):
    source = save_base(kind, tmp_path / "source", **BASES[base])
    loss = chats.fine_tune(pool, chats.job(tmp_path, source, *options.split()))
    model, tokenizer, _ = exported(capsys, tmp_path / "run", tmp_path / "merged", merge=True)
    assert_is_the_run(model, tokenizer, loss)

    out = tmp_path / "adapter"
    model, tokenizer, said = exported(capsys, tmp_path / "run", out)
    assert_is_the_run(model, tokenizer, loss)
    settings = json.loads((out / "adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == str(out / "base" if has_own_base else source)
    assert f"peft>={settings['peft_version']}" in said
    published = said[said.index("To load") :].replace(str(out), "path/to/this/model")
    assert published.replace(str(source), "path/to/the/base") in (out / "README.md").read_text()
    advice = said.partition("For a server, export with --merge")[2]
    assert obstacle in advice if obstacle else not advice


def test_an_adapter_for_a_model_that_was_published_quantized(pool, tmp_path, capsys):
    plain = save_base("gpt_oss", tmp_path / "plain")
    files = {}
    for name, tensor in tensors_in(plain).items():
        files |= in_mxfp4(name, tensor)[0]
    settings = {"quant_method": "mxfp4"}
    source = rewritten(plain, tmp_path / "source", lambda _: files, quantization_config=settings)
    loss = chats.fine_tune(pool, chats.job(tmp_path, source, LORA, f"data.tokenizer={plain}"))
    model, tokenizer, _ = exported(capsys, tmp_path / "run", tmp_path / "adapter")
    assert not hasattr(model.config, "quantization_config")
    assert_is_the_run(model, tokenizer, loss)


def test_an_adapter_stops_however_it_is_loaded(pool, tmp_path):
    source = save_base("qwen3", tmp_path / "source", **BASES["unseen"])
    chats.fine_tune(pool, chats.job(tmp_path, source, LORA))
    export(tmp_path / "run", out := tmp_path / "adapter")
    generator = pipeline("text-generation", str(out), do_sample=False, max_new_tokens=8)
    assert generator(chat("Wind?")["messages"])[0]["generated_text"][-1]["content"] == "No"
    for loader in (peft.AutoPeftModelForCausalLM, AutoModelForCausalLM):
        model = loader.from_pretrained(out)
        assert model.generation_config.eos_token_id[-1] == IM_END
        assert answer(model, generator.tokenizer) == ANSWER


@pytest.mark.parametrize(
    ("dtype", "has_own_base"), [(torch.bfloat16, False), (torch.float16, True)]
)
def test_four_bits_in_bf16_have_the_runs_base(pool, tmp_path, capsys, dtype, has_own_base):
    """Cast to bf16 before they are rounded, some values of fp16 would get other codes."""
    source = save_base("llama", tmp_path / "source", dtype=dtype)
    config = chats.job(tmp_path, source, *NF4.split(), "train.precision=bf16", "train.steps=1")
    chats.fine_tune(pool, config)
    model, _, _ = exported(capsys, tmp_path / "run", tmp_path / "adapter")
    assert (tmp_path / "adapter/base").exists() == has_own_base
    library = bitsandbytes().functional
    published = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    weight = published.model.layers[0].mlp.up_proj.weight.detach()
    expected = library.dequantize_4bit(*library.quantize_4bit(weight, quant_type="nf4"))
    found = model.get_base_model().model.layers[0].mlp.up_proj.base_layer.weight
    found = found if has_own_base else library.dequantize_4bit(found, found.quant_state)
    assert found.dtype == torch.bfloat16
    torch.testing.assert_close(found.float(), expected, rtol=2**-7, atol=0)


@pytest.mark.parametrize("options", ["mesh.tp=2", LIBRARY])
def test_a_full_run_from_four_bits_starts_from_the_model_that_was_trained(pool, tmp_path, options):
    source = save_base("llama", tmp_path / "source")
    options = [*options.split(), "train.steps=2"]
    loss = chats.fine_tune(pool, chats.job(tmp_path, source, *NF4.split(), *options))
    start = [f"checkpoint.init_from={tmp_path / 'run'}", f"run.dir={tmp_path / 'full'}"]
    config = chats.job(tmp_path, source, *start, *options, "optim.lr=0")
    assert chats.fine_tune(pool, config) == pytest.approx(loss, abs=1e-4)
