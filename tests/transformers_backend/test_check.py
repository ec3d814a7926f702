"""The self-check, with faults planted in a model that has none. It knows no model by name."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from transformers.models.llama import modeling_llama as llama

from benchmarks.architectures import examine
from tests.transformers_backend import tiny
from trainer.backends.transformers.selfcheck import check
from trainer.config.compose import compose
from trainer.errors import InputError
from trainer.training.describe import describe
from trainer.training.preflight import preflight


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STAGEWISE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def plant(monkeypatch):
    def change(owner, wrap):
        forward = owner.forward
        monkeypatch.setattr(owner, "forward", lambda *args, **kw: wrap(forward, *args, **kw))

    return change


@pytest.fixture
def described(tmp_path):
    def spec(settings, *overrides, function=describe):
        (tmp_path / "config.json").write_text(json.dumps(settings))
        return function(compose([f"model.pretrained={tmp_path}", *overrides]))

    return spec


def test_a_sound_model_is_packed_and_gets_our_attention(published):
    outcome, how = examine(published("llama"))
    assert outcome == "equal" and how.startswith("stagewise, packed")


def test_a_leak_between_documents_gets_a_call_for_each(published, plant):
    source = published("llama")
    plant(llama.LlamaMLP, lambda forward, mlp, x: forward(mlp, x + 0.02 * x.cumsum(1)))
    outcome, how = examine(source)
    assert outcome == "equal" and "by document" in how


def test_scaling_before_and_after_the_layers_is_kept(published, plant):
    def scaled(forward, model, input_ids, **options):
        options["inputs_embeds"] = 7 * model.embed_tokens(input_ids)
        result = forward(model, **options)
        result.last_hidden_state = 3 * torch.tanh(result.last_hidden_state)
        return result

    source = published("llama")
    plant(llama.LlamaModel, scaled)
    assert examine(source)[0] == "equal"


def _scaled_between(forward, model, **options):
    hook = model.layers[1].register_forward_pre_hook(lambda _, args: (2 * args[0], *args[1:]))
    with hook:
        return forward(model, **options)


def _mixed_after(forward, model, **options):
    result = forward(model, **options)
    result.last_hidden_state = result.last_hidden_state.cumsum(1)
    return result


def _remembering(forward, layer, x, **options):
    config = layer.self_attn.config
    earlier = vars(config).pop("earlier", 0) if layer.self_attn.layer_idx else 0
    vars(config)["earlier"] = x
    return forward(layer, x + earlier, **options)


@pytest.mark.parametrize(
    ("owner", "fault", "cause"),
    [
        (llama.LlamaModel, _scaled_between, "changes the hidden state between its layers"),
        (llama.LlamaModel, _mixed_after, "not the same model once it is split"),
        (llama.LlamaDecoderLayer, _remembering, "not the same model once it is split"),
        (llama.LlamaMLP, lambda forward, mlp, x: forward(mlp, x.flip(1)), "not causal"),
    ],
)
def test_what_cannot_be_split_is_refused_with_its_cause(published, plant, owner, fault, cause):
    source = published("llama")
    plant(owner, fault)
    outcome, why = examine(source)
    assert outcome == "refused" and cause in why


def _remembering_the_longest(forward, rope, x, position_ids):
    longest = max(vars(rope).get("longest", 0), position_ids.shape[1])
    vars(rope)["longest"] = longest
    return forward(rope, x, position_ids / max(1, longest / rope.config.max_position_embeddings))


def _drifting(forward, mlp, x):
    vars(mlp)["calls"] = vars(mlp).get("calls", 0) + 1
    return forward(mlp, x) * (1 + 1e-4 * mlp.calls)


def _replacing(forward, model, **options):
    model.norm = llama.LlamaRMSNorm(model.config.hidden_size)
    return forward(model, **options)


def _rescaling_to_evaluate(forward, mlp, x):
    if not mlp.training:
        mlp.up_proj.weight.div_(2)
    return forward(mlp, x)


@pytest.mark.parametrize(
    ("owner", "fault", "cause"),
    [
        (llama.LlamaRotaryEmbedding, _remembering_the_longest, "keeps state from one call"),
        (llama.LlamaModel, _replacing, "replaces some of its modules"),
        (llama.LlamaMLP, _drifting, "keeps state from one call"),
        (llama.LlamaMLP, _rescaling_to_evaluate, "changes .*up_proj.weight as it runs"),
    ],
)
def test_state_that_outlives_a_call_is_refused(described, plant, owner, fault, cause):
    settings = tiny.small_settings("llama", num_hidden_layers=2, max_position_embeddings=100)
    plant(owner, fault)
    with pytest.raises(InputError, match=cause):
        described(settings, "model.backend=transformers", "data.seq_len=128")


def test_a_rope_that_follows_the_length_is_never_packed(described):
    factors = {"short_factor": [1.0] * 48, "long_factor": [9.0] * 48}
    settings = tiny.default_settings("phi3", num_hidden_layers=2, max_position_embeddings=512)
    settings |= {"original_max_position_embeddings": 64}
    settings["rope_parameters"] = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    assert described(settings, "data.seq_len=64").library.packs
    assert not described(settings, "data.seq_len=128").library.packs


def test_the_verdict_is_cached_for_one_config(described, monkeypatch):
    settings, trials, trial = tiny.small_settings("gemma", num_hidden_layers=2), [], check._Trial
    monkeypatch.setattr(check, "_Trial", lambda *args: trials.append(args) or trial(*args))
    assert described(settings) == described(settings) and len(trials) == 1
    described(settings | {"rms_norm_eps": 0.1})
    assert len(trials) == 2


@pytest.mark.parametrize("kind", ["opt", "gemma3_text"])
def test_a_model_is_described_alike_whatever_part_of_it_is_cached(published, tmp_path, kind):
    config = compose([f"model.pretrained={published(kind)}", "data.seq_len=20"])
    whole, entries = describe(config), list((tmp_path / "cache" / "models").iterdir())
    assert len(entries) > len(whole.blocks)
    for entry in sorted(entries, key=lambda path: path.stat().st_mtime_ns)[1:]:  # the traces
        entry.unlink()
        shutil.rmtree(tmp_path / "cache" / "descriptions")
        assert describe(config) == whole


def test_a_cached_model_is_planned_without_torch_and_follows_its_keys(published):
    job = [f"model.pretrained={published('opt')}", "data.seq_len=20", "hardware=h100", "mesh.pp=2"]
    model = preflight(compose(job))[1]
    script = "import sys, trainer.cli; sys.modules['torch'] = None; trainer.cli.run()"
    shown = subprocess.check_output([sys.executable, "-c", script, "plan", "--json", *job])
    assert json.loads(shown)["fits"]
    for change in ("lora.rank=2", "data.seq_len=16", "train.precision=fp32"):
        assert preflight(compose([*job, change]))[1] != model


def test_a_layer_is_not_charged_for_the_embeddings_table(described):
    settings = tiny.small_settings("gemma", num_hidden_layers=1)
    small, large = (described(settings | {"vocab_size": size}) for size in (512, 4096))
    assert small.units[1].block.work == large.units[1].block.work


def test_a_model_that_cannot_be_shrunk_points_to_verify(described, monkeypatch):
    monkeypatch.setattr(check, "_MOST_VALUES", 0)
    model = described(tiny.small_settings("gemma", num_hidden_layers=2))
    assert not model.library.packs and "Run `stagewise verify`" in " ".join(model.notices)


LLAMA = {"model_type": "llama", "num_hidden_layers": 2}
GEMMA = LLAMA | {"model_type": "gemma"}


def test_auto_is_native_only_where_a_family_is_exact(described):
    assert described(LLAMA).architecture and not described(LLAMA).library
    model = described(LLAMA | {"hidden_act": "gelu"})
    assert model.library and "LlamaForCausalLM of transformers" in model.notices[0]
    with pytest.raises(InputError, match='hidden_act="gelu".* Use model.backend=transformers'):
        described(LLAMA | {"hidden_act": "gelu"}, "model.backend=native")


@pytest.mark.parametrize(
    ("settings", "overrides", "told"),
    [
        ({"model_type": "gemma4_text"}, "", '"gemma4_text".* more than the hidden state'),
        ({"model_type": "unheard_of"}, "", "remote code never runs"),
        ({"model_type": "t5"}, "", "no causal language model"),
        ({"model_type": "bert", "num_hidden_layers": 2}, "", "not causal"),
        (GEMMA | {"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "", "remote code mine"),
        (GEMMA | {"auto_map": {"AutoModel": "mine.SparseGemmaModel"}}, "", "remote code mine"),
        (GEMMA | {"architectures": ["GemmaForTokenClassification"]}, "", "not GemmaForCausalLM"),
        (GEMMA | {"num_hidden_layers": 10**9}, "", "limit is 10,000"),
        (GEMMA | {"hidden_size": "wide"}, "", "hidden_size"),
        (GEMMA | {"quantization_config": {"quant_method": "awq"}}, "", "unquantized weights"),
        ({"model_type": "opt"}, "data.seq_len=4096", "Use data.seq_len=2048 or less"),
        (GEMMA, "mesh.tp=2", "mesh.tp=2 cannot divide .* more stages"),
        (GEMMA, "memory=selective", "memory=recompute"),
        (GEMMA, "lora.rank=2 lora.targets=[c_attn]", "Choose among lora.targets=.q_proj"),
    ],
)
def test_bad_input_is_refused_by_name(described, settings, overrides, told):
    with pytest.raises(InputError, match=told):
        described(settings, *overrides.split(), function=preflight)


def test_a_config_cannot_name_a_kernel_on_the_hub(described):
    remote = {"attn_implementation": "some/kernel", "_experts_implementation": "some/kernel"}
    model = described(
        tiny.small_settings("mixtral", num_hidden_layers=2) | remote, "model.backend=transformers"
    )
    assert "some/kernel" not in model.library.settings
    assert model.library.own_experts


def test_the_search_for_a_mesh_leaves_tp_out(described):
    cluster = "hardware=h100", "hardware.devices=8", "data.seq_len=4096"
    config, _ = described({"model_type": "gemma"}, *cluster, function=preflight)
    assert (config.mesh.tp, config.mesh.pp * config.mesh.dp) == (1, 8)
