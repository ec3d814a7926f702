import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.config.compose import compose
from trainer.config.overrides import normalize, quote, read
from trainer.errors import InputError


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("data.path=corpus/lang=fr/été (1).txt", "corpus/lang=fr/été (1).txt"),
        ("data.path=l'été.txt", "l'été.txt"),
        (r"data.path=a\=b\ c", "a=b c"),
        ("data.path=[0-9]*.jsonl", "[0-9]*.jsonl"),
        ("data.path=shards/{a,b}.txt", "shards/{a,b}.txt"),
        ("data.path=2024", "2024"),
        ("data.path=[a=1.txt, é]", ["a=1.txt", "é"]),
        (
            "data.path=[{path:é b,weight:0.7},{path:2024,weight:1}]",
            [{"path": "é b", "weight": 0.7}, {"path": "2024", "weight": 1}],
        ),
        ("data.path=[{'path': 'a', 'weight': 2}]", [{"path": "a", "weight": 2}]),
        ("data.chat_template={{ a | join(',') }}", "{{ a | join(',') }}"),
        ('wandb.tags=["a b",$x,007]', ["a b", "$x", "007"]),
        ("run.name=1e5", "1e5"),
        ("run.name=true", "true"),
        ("run.name='a,b'", "a,b"),
        ("run.name=<script>", "<script>"),
        ("launcher.time=12:00:00", "12:00:00"),
        ("launcher.sbatch={cpus-per-task:8,mem:0}", {"cpus-per-task": 8, "mem": 0}),
        ("++train.seed=3", 3),
        ("mesh.dp=None", None),
        ("partition.cuts=[1.5, 3]", [1.5, 3]),
    ],
)
def test_a_value_arrives_as_it_was_meant(override, value):
    assert list(read([override]).values.values()) == [value]
    assert normalize(normalize(override)) == normalize(override)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.text("aé1 =,'\"\\[]{}:$()", max_size=8))
def test_any_text_is_read_or_refused_and_quoted_text_is_kept(text):
    assert read([f"run.name={quote(text)}"]).values == {"run.name": text}
    try:
        once = normalize(f"run.name={text}")
        assert read([once]) == read([f"run.name={text}"])
    except InputError as error:
        assert "run.name" in str(error)


def test_free_form_keys_nest_and_merge():
    config = compose(["model._target_=a.b", "model.args={x:1}", "+model.args.y.z=two"])
    assert config.model.args == {"x": 1, "y": {"z": "two"}}


def test_the_later_of_two_overrides_counts():
    config = compose(["partition=uniform", "train.seed=1", "partition=analytic", "train.seed=2"])
    assert (config.partition.kind, config.train.seed) == ("analytic", 2)


def test_a_deleted_key_has_its_default():
    assert compose(["experiment=mesh64", "~mesh.dp"]).mesh.dp is None


@pytest.mark.parametrize(
    ("override", "told"),
    [
        ("train.stpes=3", "Did you mean train.steps?"),
        ("+train.stpes=3", "Did you mean train.steps?"),
        ("lr=0.1", "Did you mean optim.lr?"),
        ("train.microbatches=4", "Did you mean schedule.microbatches?"),
        ("shedule=1f1b", "Did you mean schedule?"),
        ("lora.xyz=1", "rank, alpha, targets"),
        ("schedule=zbv", "Did you mean schedule=zb_v?"),
        ("schedule.kind=gpipe", "Use schedule=OPTION"),
        ("hydra.run.dir=a", "Use run.dir"),
        ("mesh.pp", "key=value"),
        ("mesh.pp=2,4", "Add -m"),
        ("schedule=gpipe,1f1b", "Add -m"),
        ("run.name=${nowhere}", "run.name cannot be resolved"),
    ],
)
def test_a_mistake_is_told_with_the_way_out(override, told):
    with pytest.raises(InputError) as refusal:
        compose([override])
    assert told in str(refusal.value)
