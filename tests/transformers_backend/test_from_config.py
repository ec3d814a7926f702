"""Models that start from a config.json alone, with random weights."""

import json
import shutil

import pytest
import torch
import transformers
from transformers import initialization

from tests.checkpoint.references import tensors_in
from tests.transformers_backend import tiny
from trainer.backends.backend import backend_of
from trainer.backends.transformers.initial import InitialWeights
from trainer.config import stored
from trainer.config.compose import compose
from trainer.errors import InputError
from trainer.export.command import export
from trainer.hub.names import hub_tensors
from trainer.hub.writing import lazy_tensor
from trainer.models.parameters import ParamSpec
from trainer.training.preflight import preflight

SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 300}
LLAMA = SMALL | {"model_type": "llama", "intermediate_size": 64, "max_position_embeddings": 96}
NATIVE = {
    "llama": LLAMA | {"initializer_range": 0.1, "pad_token_id": 5},
    "gpt2": SMALL | {"model_type": "gpt2", "attn_pdrop": 0},
    "mixtral": LLAMA | {"model_type": "mixtral", "num_key_value_heads": 2, "num_local_experts": 2},
}
TODAYS = {
    "deepseek_v3": "mesh.ep=2",
    "glm4_moe": "mesh.ep=2",
    "qwen3_5_text": "",
    "gemma3": "",
}


def written(folder, settings, name="config.json"):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(json.dumps(settings))
    return folder / name


def settings_in(folder):
    return json.loads((folder / "config.json").read_text())


def settled(*overrides):
    return preflight(compose(["hardware=cpu", "mesh=single", *overrides]))


def library_start(settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**settings)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("kind", TODAYS)
def test_a_config_trains_alike_on_every_mesh_and_exports(train, published, tmp_path, kind):
    source = written(tmp_path / "source", settings_in(published(kind)))
    run = [f"model.config={source}", *tiny.documents(tmp_path), "model.dropout=0", "train.steps=2"]
    alone = train(tmp_path / "one", *run, "mesh=single")
    spread = train(tmp_path / "four", *run, "mesh.pp=2", "mesh.dp=2", *TODAYS[kind].split())
    assert spread == pytest.approx(alone, abs=1e-5)
    shutil.rmtree(source.parent)
    for name in ("one", "four"):
        export(tmp_path / name, tmp_path / f"{name}-out")
    exported = tensors_in(tmp_path / "four-out")
    torch.testing.assert_close(exported, tensors_in(tmp_path / "one-out"), atol=1e-6, rtol=0)
    assert exported.keys() == tensors_in(published(kind)).keys()
    tiny.load(tmp_path / "four-out")


@pytest.mark.parametrize("kind", [*TODAYS, "rwkv"])  # whose initializer reads other tensors
def test_the_weights_are_those_of_the_librarys_initializer(published, tmp_path, kind):
    settings = settings_in(published(kind))
    overrides = [f"model.config={written(tmp_path, settings)}", f"data.seq_len={tiny.SEQ_LEN}"]
    model = settled(*overrides, "model.dropout=0")[1]
    draw = backend_of(model).random_weights(0)
    theirs = library_start(settings).state_dict()
    drawn = {name: draw(param, param.shard()) for name, param in model.params.items()}
    again = backend_of(model).random_weights(0)
    for name, param in reversed(model.params.items()):
        assert tiny.have_same_statistics(drawn[name], theirs[name]), name
        shard = param.shard(2, 1)
        assert again(param, shard).equal(drawn[name][shard.index(param.shape)]), name
    wide = (v for v in drawn.values() if v.dim() > 1 and v.shape[:2] != (1, 1))  # RWKV's vectors
    matrices = [m for v in wide for m in (v if v.dim() == 3 else [v])]
    assert len({matrix.sum().item() for matrix in matrices}) == len(matrices)
    table = model.tables[0]
    assert not backend_of(model).random_weights(1)(table, table.shard()).equal(drawn[table.name])


@pytest.mark.parametrize("kind", NATIVE)
def test_a_native_family_starts_as_the_library_would(tmp_path, kind):
    model = settled(f"model.config={written(tmp_path, NATIVE[kind], 'own.json')}")[1]
    assert model.architecture
    draw = backend_of(model).random_weights(0)
    theirs = library_start(NATIVE[kind]).state_dict()
    for name, tensor in hub_tensors(model, stacked=True).items():
        assert tiny.have_same_statistics(lazy_tensor(tensor, draw).make(), theirs[name]), name


def test_a_run_outlives_the_folder_of_its_config_and_tokenizer(train, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    source = tmp_path / "source"
    written(source, LLAMA | {"dtype": "bfloat16", "quantization_config": {"quant_method": "awq"}})
    words = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2, "</s>": 3}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    options = {"tokenizer_object": words, "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(**options).save_pretrained(source)
    (tmp_path / "text.txt").write_text("a b b a a a b " * 200)
    run = [f"model.config={source}", f"data.path={tmp_path / 'text.txt'}", "data.seq_len=16"]
    run += ["mesh=single", "train.precision=bf16", "optim.lr_decay=constant"]
    run += ["train.global_batch_size=2", "optim.warmup_steps=0"]
    whole = train(tmp_path / "whole", *run, "train.steps=2")
    train(tmp_path / "run", *run, "train.steps=1")
    shutil.rmtree(source)
    assert train(tmp_path / "run", *run, "train.steps=2") == whole
    start = f"checkpoint.init_from={tmp_path / 'whole'}"
    train(tmp_path / "lora", *run, "train.steps=1", "lora.rank=2", start)
    shutil.rmtree(tmp_path / "whole")
    export(tmp_path / "lora", tmp_path / "merged", merge=True)
    export(tmp_path / "run", tmp_path / "out")
    for folder in (tmp_path / "out", tmp_path / "merged"):
        assert "quantization_config" not in settings_in(folder)
        assert {tensor.dtype for tensor in tensors_in(folder).values()} == {torch.bfloat16}
        assert transformers.AutoTokenizer.from_pretrained(folder).encode("b a") == [2, 1]
        tiny.load(folder)


def test_a_vector_that_the_initializer_misses_keeps_its_constructors_value():
    settings = LLAMA | {"model_type": "apertus", "num_key_value_heads": 2}
    name = "model.layers.1.mlp.act_fn.alpha_p"
    wanted = library_start(settings).get_parameter(name)
    param = ParamSpec(name, tuple(wanted.shape))
    assert InitialWeights(json.dumps(settings), 0)(param, param.shard()).equal(wanted)


def test_a_weight_that_the_initializer_misses_is_refused(published, monkeypatch):
    overrides = [f"model.config={published('gemma3')}", f"data.seq_len={tiny.SEQ_LEN}"]
    model = settled(*overrides, "model.dropout=0")[1]
    monkeypatch.setattr(initialization, "normal_", lambda *args, **options: None)
    with pytest.raises(InputError, match="does not set .*embed_tokens.* as model.pretrained"):
        backend_of(model).random_weights(0)(model.tables[0], model.tables[0].shard())


def test_an_earlier_runs_rate_does_not_pass_between_random_and_trained_weights(tmp_path):
    for before, after, rate in (("config", "pretrained", 2e-5), ("pretrained", "config", 3e-4)):
        earlier = tmp_path / f"{before}.yaml"
        earlier.write_text(stored.dump(compose([f"model.{before}=org/one", "optim.lr=0.5"])))
        config = compose([f"model.{after}=org/other"], earlier=earlier)
        assert config.optim.lr == rate and getattr(config.model, before) is None


def test_the_defaults_are_those_of_pretraining(tmp_path):
    long = written(tmp_path, LLAMA | {"max_position_embeddings": 32768}, "long.json")
    config = compose([f"model.config={long}"])
    assert (config.optim.lr, config.data.seq_len) == (3e-4, 4096)
    assert settled(f"model.config={written(tmp_path, LLAMA)}")[0].data.seq_len == 96


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("lora.rank=4", "would freeze the random weights"),
        ("model.pretrained=org/name", "both name the model"),
        ("model.revision=main", "is a file"),
    ],
)
def test_refusals(tmp_path, override, words):
    with pytest.raises(InputError, match=words):
        settled(f"model.config={written(tmp_path, LLAMA)}", override)
