import pytest

from trainer.config import stored
from trainer.config.compose import compose
from trainer.config.schema import Config, LauncherConfig, ModelConfig
from trainer.errors import InputError


def test_a_config_comes_back_whole(tmp_path):
    config = compose(["run.name=1e5", "data.path=[{path:é b,weight:0.7}]", "optim.lr=1e-5"])
    (tmp_path / "resolved.yaml").write_text(stored.dump(config), encoding="utf-8")
    assert stored.load(tmp_path / "resolved.yaml") == config


def test_keys_that_an_older_version_lacked_have_their_defaults():
    assert stored.loads("format: 1\ntrain: {steps: 3}").train.hang_timeout_s == 600


@pytest.mark.parametrize(
    ("text", "told"),
    [("format: 2\nnew: {}", "Upgrade"), ("train: {}", "no format"), ("[", "not valid YAML")],
)
def test_another_file_is_refused(text, told):
    with pytest.raises(InputError, match=told):
        stored.loads(text)


def test_secrets_are_not_stored_and_all_else_is(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "s3cret-from-the-environment")
    harmless = ["export HF_TOKEN=$(cat ~/.token)", "export TOKENIZERS_PARALLELISM=false"]
    secret = ["export WANDB_API_KEY='s3cret one'", "wandb login s3cret", "hf login --token s3cret"]
    secret += ["export https_proxy=http://me:s3cret@proxy:80", "x s3cret-from-the-environment"]
    secret += ["export WANDB_KEY=s3cret", "git clone https://s3cret@host/x"]
    assert stored.to_dict(compose(["run.dir=out/token=5"]))["run"]["dir"] == "out/token=5"
    args = {"hub": {"token": "s3cret"}, "pad_token": "<pad>", "tokens": "all"}
    config = Config(ModelConfig(args=args), launcher=LauncherConfig(setup=harmless + secret))
    assert "s3cret" not in stored.dump(config)
    kept = stored.loads(stored.dump(config))
    assert kept.launcher.setup[:2] == harmless
    assert kept.model.args == args | {"hub": {"token": "<redacted>"}}
    assert stored.dump(kept) == stored.dump(config)
    assert stored.loads(stored.dump(config, redact=False)) == config
