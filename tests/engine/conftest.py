import pytest
import torch
import transformers

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.1,
}
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"]}
    | dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8)
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 4, "num_experts_per_tok": 2},
}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for kind, settings in MODELS.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(root / kind)
    settings = transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=2, n_head=2, attn_pdrop=0)
    transformers.GPT2LMHeadModel(settings).save_pretrained(root / "gpt2")
    return root
