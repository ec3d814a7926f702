import json
import re
import subprocess
import sys
from dataclasses import fields, replace

import huggingface_hub
import pytest

from trainer.config.schema import ModelConfig
from trainer.errors import InputError
from trainer.hub.config import dropout_notice, pretrained_architecture
from trainer.hub.files import fetch_weights, pinned, weight_files
from trainer.models.architecture import RopeScaling
from trainer.models.family import family_names

LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 48,
    "vocab_size": 100,
}
QWEN2 = {**LLAMA, "model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
MISTRAL = {**LLAMA, "model_type": "mistral", "architectures": ["MistralForCausalLM"]}
GPT2 = {"model_type": "gpt2", "n_layer": 2, "n_embd": 32, "n_head": 4}
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.fixture
def model(tmp_path):
    def write(settings, **keys):
        raw = settings if isinstance(settings, bytes) else json.dumps(settings).encode()
        (tmp_path / "config.json").write_bytes(raw)
        return ModelConfig("hf", pretrained=str(tmp_path), **keys)

    return write


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"rope_theta": 500000, "rope_scaling": {"type": "llama3", **LLAMA3}},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}},
    ],
)
def test_every_spelling_of_rope_is_read(model, rope):
    shape = pretrained_architecture(model(LLAMA | rope))
    assert (shape.rope_theta, shape.rope_scaling) == (5e5, RopeScaling("llama3", 8, 1, 4, 64))


@pytest.mark.parametrize("family", family_names())
def test_a_silent_file_means_what_it_means_to_transformers(model, family):
    from transformers import AutoConfig

    source = model({"model_type": family})
    theirs = AutoConfig.from_pretrained(source.pretrained)
    assert pretrained_architecture(source) == pretrained_architecture(model(theirs.to_dict()))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (LLAMA | {"model_type": "gemma"}, 'model_type="gemma"'),
        (MISTRAL | {"sliding_window": "16"}, 'sliding_window="16"'),
        (MISTRAL | {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types="),
        (LLAMA | {"architectures": ["LlamaForTokenClassification"]}, "TokenClassification"),
        (LLAMA | {"rope_scaling": {"type": "longrope"}}, 'rope_type="longrope"'),
        (LLAMA | {"rope_scaling": {"type": "linear"}}, "factor=null"),
        (LLAMA | {"rope_parameters": {"rope_type": "dynamic"}}, 'rope_type="dynamic"'),
        (LLAMA | {"rope_parameters": {"full_attention": {}}}, "rope_parameters="),
        (LLAMA | {"rope_scaling": {"rope_type": "llama3"}}, "low_freq_factor=null"),
        (LLAMA | {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        (LLAMA | {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config="),
        (LLAMA | {"hidden_act": "gelu"}, 'hidden_act="gelu"'),
        (LLAMA | {"sliding_window": 16}, "sliding_window=16"),
        (LLAMA | {"quantization_config": {"bits": 4}}, "quantization_config="),
        (LLAMA | {"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "remote code"),
        (LLAMA | {"num_key_value_heads": 3}, "num_key_value_heads=3"),
        (LLAMA | {"hidden_size": "32"}, 'hidden_size="32"'),
        (LLAMA | {"tie_word_embeddings": "false"}, 'tie_word_embeddings="false"'),
        (LLAMA | {"num_hidden_layers": 10**9}, "limit is 10,000"),
        (QWEN2 | {"use_sliding_window": True, "max_window_layers": 1}, "use_sliding_window=true"),
        (QWEN2 | {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types="),
        (GPT2 | {"activation_function": "gelu"}, 'activation_function="gelu"'),
        (GPT2 | {"scale_attn_weights": False}, "scale_attn_weights=false"),
        (GPT2 | {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        (GPT2 | {"add_cross_attention": True}, "add_cross_attention=true"),
        (GPT2 | {"embd_pdrop": 0.0}, "model.dropout=0.1"),
        (b'{"model_type": "llama",', "not valid JSON"),
        (b"[]", "JSON object"),
    ],
)
def test_what_would_be_computed_differently_is_refused_by_name(model, settings, named):
    with pytest.raises(InputError, match=named):
        pretrained_architecture(model(settings))


# These change no loss and no gradient of a causal language model.
INERT = re.compile(
    r"(bos|eos)_token_id|initializer_range|use_cache|pretraining_tp|summary_.*"
    r"|reorder_and_upcast_attn"  # asks for scores in fp32, which the native kernels have
)
ACTIVE = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "attn_pdrop": 0.0}
# These count only with a window that is switched on, or with a RoPE that is scaled.
DEPENDENT = {"sliding_window", "max_window_layers", "max_position_embeddings"}


@pytest.mark.parametrize("family", family_names())
def test_a_native_family_leaves_out_no_setting_of_the_librarys_class(model, family):
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    def read(settings):
        try:
            return pretrained_architecture(model(settings)), dropout_notice(model(settings))
        except InputError:
            return None

    theirs = CONFIG_MAPPING[family]()
    settings = {"model_type": family} | ACTIVE
    names = {f.name for f in fields(theirs)} - {f.name for f in fields(PreTrainedConfig)}
    ignored = set()
    for name in filter(lambda name: not INERT.fullmatch(name), names):
        value = settings.get(name, getattr(theirs, name))
        others = [not value] if isinstance(value, bool) else [0.25, 2, [0], "other"]
        if all(read(settings | {name: other}) == read(settings) for other in others):
            ignored.add(name)
    if family == "gpt2":  # its embedding has no padding row in the library either
        ignored.remove("pad_token_id")
    assert read(settings) and ignored <= DEPENDENT


def test_a_window_that_is_switched_off_is_no_obstacle(model):
    unused = {"sliding_window": 16, "use_sliding_window": False, "max_window_layers": 1}
    assert pretrained_architecture(model(QWEN2 | unused)) == pretrained_architecture(model(QWEN2))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(model, encoding):
    saved = json.dumps(LLAMA, indent=2).replace("\n", "\r\n").encode(encoding)
    assert pretrained_architecture(model(saved)) == pretrained_architecture(model(LLAMA))


def test_dropout_is_imported_unless_overridden_and_attention_dropout_is_announced(model):
    assert pretrained_architecture(model(GPT2)).dropout == 0.1
    assert pretrained_architecture(model(GPT2 | {"embd_pdrop": 0.3}, dropout=0.0)).dropout == 0
    assert "attn_pdrop=0.1), which is not applied" in dropout_notice(model(GPT2))
    assert "attention_dropout=0.2" in dropout_notice(model(LLAMA | {"attention_dropout": 0.2}))
    assert dropout_notice(model(LLAMA)) is None
    assert dropout_notice(model(GPT2, dropout=0.0)) is None


def test_describing_needs_neither_weights_nor_heavy_imports(model):
    script = (
        "import sys, trainer.checkpoint.resume\n"
        "from trainer.config.schema import Config, ModelConfig\n"
        "from trainer.training.describe import describe\n"
        "spec = describe(Config(ModelConfig('hf', pretrained=sys.argv[1])))\n"
        "print(spec.layers, {'torch', 'transformers'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, model(LLAMA).pretrained]
    assert subprocess.check_output(command, text=True, timeout=60) == "2 set()\n"


def test_missing_files_are_named(model, tmp_path):
    source = model(LLAMA)
    with pytest.raises(InputError, match="is not a folder"):
        pinned(replace(source, pretrained=str(tmp_path / "absent")))
    with pytest.raises(InputError, match="applies to hub models"):
        pinned(replace(source, revision="main"))
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(InputError, match="Pickled weights are not read"):
        fetch_weights(source)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"w": "part-2.safetensors"}}))
    with pytest.raises(InputError, match="has no part-2.safetensors"):
        fetch_weights(source)
    index.write_text(json.dumps({"weight_map": {"w": "../part-2.safetensors"}}))
    with pytest.raises(InputError, match="does not lie beside it"):
        fetch_weights(source)


def test_a_fetched_model_in_shards_is_found_without_asking_the_hub(tmp_path, monkeypatch):
    commit, repository = "a" * 40, tmp_path / "models--some--model"
    held, lacking = (repository / part / commit for part in ("snapshots", ".no_exist"))
    held.mkdir(parents=True)
    lacking.mkdir(parents=True)
    (lacking / "model.safetensors").touch()
    (held / "part-1.safetensors").touch()
    (held / "config.json").write_text("{}")
    index = {"weight_map": {"w": "part-1.safetensors"}}
    (held / "model.safetensors.index.json").write_text(json.dumps(index))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *a, **k: pytest.fail("asked"))
    source = ModelConfig("hf", pretrained="some/model", revision=commit)
    assert weight_files(source) == [held / "part-1.safetensors"]
