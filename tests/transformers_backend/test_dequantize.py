"""Quantized models and other spellings, against what `from_pretrained` makes of the same files."""

import json

import pytest
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme

from tests.checkpoint.references import tensors_in
from tests.transformers_backend import tiny
from tests.transformers_backend.test_weights import loaded, rewritten
from trainer.backends.transformers import dequantize
from trainer.config.compose import compose
from trainer.errors import InputError
from trainer.export.command import export
from trainer.training.describe import describe

FP8 = {"quant_method": "fp8", "weight_block_size": [16, 16]}
CHANNELS = {"type": "float", "num_bits": 8, "strategy": "channel"}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 16}
INT8 = {"type": "int", "num_bits": 8, "strategy": "channel"}
NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}


def compressed(form, *schemes, **others):
    groups = {f"g{n}": {"targets": ["Linear"], "weights": w} for n, w in enumerate(schemes)}
    settings = {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}
    return settings | {"quantization_status": "compressed", "ignore": ["lm_head"]} | others


def powers_of_two(*shape):
    return 2.0 ** torch.randint(-9, -5, shape)


def in_fp8(scale_name, block, scale_type=torch.float32):
    def quantize(weight):
        rows, columns = block or (1, weight.shape[1])
        scales = powers_of_two(len(weight) // rows, weight.shape[1] // columns)
        codes = weight / torch.kron(scales, torch.ones(rows, columns))
        return {"weight": codes.to(torch.float8_e4m3fn), scale_name: scales.to(scale_type)}

    return quantize


def in_fp4(weight):
    rows, columns = weight.shape
    codes = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
    return {"weight": codes, "scale": powers_of_two(rows, columns // 16).to(torch.float8_e8m0fnu)}


def in_integers(form, weights):
    def quantize(weight):
        scales = powers_of_two(len(weight), weight.shape[1] // weights.get("group_size", 1))
        scales = scales if "group_size" in weights else scales[:, :1].clone()
        scheme = QuantizationScheme(targets=["Linear"], weights=weights)
        compressor = BaseCompressor.get_value_from_registry(form)
        return compressor.compress({"weight": weight, "weight_scale": 8 * scales}, scheme)

    return quantize


def in_nvfp4(weight):
    rows, columns = weight.shape
    return {
        "weight_packed": torch.randint(256, (rows, columns // 2), dtype=torch.uint8),
        "weight_scale": (64 * powers_of_two(rows, columns // 16)).to(torch.float8_e4m3fn),
        "weight_global_scale": torch.tensor([4.0]),
    }


def quantized(tensors, quantize, wanted="proj.weight"):
    files = {name: tensor for name, tensor in tensors.items() if not name.endswith(wanted)}
    for name in tensors.keys() - files.keys():
        module = name.removesuffix("weight")
        files |= {module + leaf: tensor for leaf, tensor in quantize(tensors[name]).items()}
    return files


def as_the_library_reads(source, settings):
    is_compressed = settings["quant_method"] == "compressed-tensors"
    kind = "CompressedTensorsConfig" if is_compressed else "FineGrainedFP8Config"
    config = getattr(transformers, kind)(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, quantization_config=config, dtype=torch.float32
    )
    return model.state_dict()


@pytest.mark.parametrize(
    ("kind", "settings", "quantize"),
    [
        ("llama", FP8, in_fp8("scale", (16, 16), torch.float8_e8m0fnu)),
        ("qwen3_moe", FP8, in_fp8("qscale_weight", (16, 16))),
        ("llama", FP8 | {"expert_dtype": "fp4"}, in_fp4),
        ("llama", FP8 | {"quant_method": "mxfp8"}, in_fp8("weight_scale_inv", (1, 16))),
        ("qwen3_moe", compressed("float-quantized", CHANNELS), in_fp8("weight_scale", None)),
        ("qwen3_moe", compressed("pack-quantized", INT4), in_integers("pack-quantized", INT4)),
        ("llama", compressed("pack-quantized", INT8), in_integers("pack-quantized", INT8)),
        ("llama", compressed("nvfp4-pack-quantized", NVFP4), in_nvfp4),
        ("llama", compressed("int-quantized", INT8), in_integers("int-quantized", INT8)),
    ],
)
def test_the_numbers_are_those_of_from_pretrained(published, tmp_path, kind, settings, quantize):
    files = quantized(tensors_in(published(kind)), quantize)
    source = rewritten(
        published(kind), tmp_path / "a", lambda _: files, quantization_config=settings
    )
    wanted, found = as_the_library_reads(source, settings), loaded(source)
    assert found.keys() == wanted.keys()
    assert all(found[name].float().equal(tensor) for name, tensor in wanted.items())


def test_stacked_experts_in_fp8_are_read_a_run_at_a_time():
    codes, scales = torch.randn(4, 24, 40).to(torch.float8_e4m3fn), powers_of_two(4, 2, 3)
    tensors = {
        "up": dequantize.LazyTensor("F8_E4M3", (4, 24, 40), lambda: codes),
        "up_scale_inv": dequantize.LazyTensor("F32", (4, 2, 3), lambda: scales),
    }
    wanted = codes.float() * torch.kron(scales, torch.ones(1, 16, 16))[:, :24, :40]
    (found,) = dequantize.dequantized(tensors, {"quantization_config": FP8}).values()
    assert found.make().float().equal(wanted) and found.part(slice(1, 3)).float().equal(wanted[1:3])


def as_kimi_k2(settings):
    remote = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    return {"model_type": "kimi_k2", "auto_map": remote}


def as_kimi_k25(settings):
    name = "KimiK25ForConditionalGeneration"
    text = settings["text_config"] | {"model_type": "kimi_k2"}
    text["quantization_config"] = compressed("pack-quantized", INT4)
    remote = {"AutoModel": f"modeling_kimi_k25.{name}"}
    return {"architectures": [name], "auto_map": remote, "text_config": text}


@pytest.mark.parametrize(
    ("kind", "respell"), [("deepseek_v3", as_kimi_k2), ("kimi_k25", as_kimi_k25)]
)
def test_kimi_trains_as_published_and_its_export_loads(train, published, tmp_path, kind, respell):
    plain = published(kind)
    settings, files = respell(json.loads((plain / "config.json").read_text())), tensors_in(plain)
    auto = transformers.AutoModelForCausalLM
    if "text_config" in settings:
        experts = tuple(name for name in files if ".experts." in name)
        files = quantized(files, in_integers("pack-quantized", INT4), experts)
        auto = transformers.AutoModelForImageTextToText
    source = rewritten(plain, tmp_path / "source", lambda _: files, **settings)
    run = [f"model.pretrained={source}", *tiny.documents(tmp_path), "mesh=single", "train.steps=1"]
    losses = train(tmp_path / "run", *run, "optim.lr=0")
    export(tmp_path / "run", tmp_path / "out")
    exported, report = auto.from_pretrained(
        tmp_path / "out", dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()
    assert losses == pytest.approx(tiny.sgd(exported, tmp_path / "run", 1), abs=1e-5)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({"quant_method": "gptq"}, "quant_method=gptq"),
        (compressed("marlin-24", INT4), "format=marlin-24"),
        (compressed("dense", CHANNELS), "format=dense"),
        (compressed("pack-quantized", INT4, INT8), "several schemes"),
        (compressed("pack-quantized", INT4 | {"actorder": "group"}), "actorder"),
        (compressed("pack-quantized", INT4 | {"strategy": "odd"}), "unknown form"),
        (compressed("pack-quantized", INT4, transform_config={"u": 1}), "transform_config"),
        (compressed("float-quantized", sparsity_config={"format": "sparse-bitmask"}), "sparse"),
    ],
)
def test_what_cannot_be_read_is_refused_from_config_json(tmp_path, settings, told, nested):
    given = {"quantization_config": settings}
    given = (
        {"model_type": "gemma3", "text_config": given}
        if nested
        else {"model_type": "llama"} | given
    )
    (tmp_path / "config.json").write_text(json.dumps(given))
    with pytest.raises(InputError, match=f"{told}.*unquantized weights"):
        describe(compose([f"model.pretrained={tmp_path}"]))


def test_packed_integers_name_the_package_that_they_need(monkeypatch):
    monkeypatch.setattr(dequantize, "find_spec", lambda name: None)
    dequantize.check_quantization(
        {"quantization_config": compressed("float-quantized", CHANNELS)}, ""
    )
    with pytest.raises(InputError, match="pip install compressed-tensors"):
        dequantize.check_quantization(
            {"quantization_config": compressed("pack-quantized", INT4)}, ""
        )
