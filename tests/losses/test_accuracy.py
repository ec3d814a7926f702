"""The share of the targets that are likelier than any other token."""

import pytest
import torch
import transformers

from tests.losses import jobs
from tests.training.runs import column
from trainer.nn import fused, head


@pytest.mark.parametrize("softmax", ["_cpu_softmax", "_eager_softmax", "_fused_softmax"])
def test_a_label_that_ties_or_lies_in_another_run_does_not_win(softmax, monkeypatch):
    monkeypatch.setattr(fused, "build", lambda function: function)
    logits = torch.tensor([[1.0, 3, 2], [1, 3, 2], [3, 3, 2], [1, 2, 3], [3, 2, 1]])
    found = getattr(head, softmax)(logits.clone(), torch.tensor([[1], [2], [0], [7], [-100]]))
    assert found.other.flatten().tolist() == [2, 3, 3, 3, 3]
    torch.testing.assert_close(found.logsumexp, logits.logsumexp(1, True))


@pytest.mark.parametrize("layout", ["mesh.tp=2 mesh.cp=2", "mesh.pp=2 model.backend=transformers"])
@torch.no_grad()
def test_a_shared_target_counts_in_each_of_its_documents(run, llama, layout):
    """The records follow the model's own choices, but for one token."""
    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    greedy = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=30, eos_token_id=None)
    ids = greedy.repeat(4, 1)
    ids[range(4), [15, 20, 25, 30]] = torch.tensor([9, 99, 139, 249])
    jobs.write("ids.jsonl", ({"input_ids": i, "labels": [-100] * 3 + i[3:]} for i in ids.tolist()))
    wanted = (model(ids).logits.argmax(2)[:, 2:-1] == ids[:, 3:]).float().mean().item()

    data = "data.path=ids.jsonl data.eval_path=ids.jsonl train.eval_at_start=true"
    run(f"model.pretrained={llama} {data} train.steps=1 schedule.microbatches=1 {layout}")

    assert column("train/computed_tokens") < column("train/document_tokens")
    assert 0.5 < wanted < 1
    assert column("train/accuracy") == column("eval/start_accuracy") == pytest.approx([wanted])
