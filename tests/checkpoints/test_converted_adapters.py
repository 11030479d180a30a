"""Adapters and models that llama.cpp's converters wrote, in each pairing, against peft."""

import pytest
from support import families, llama_cpp, tiny
from support.adapters import adapted, dense_modules, reference
from support.families import assert_close
from support.heads import Head
from support.passes import logits_of

from tokenleap import CheckpointError, load_model

pytestmark = [llama_cpp.needed, pytest.mark.slow]

TEXT = tiny.some_tokens(40)
CHANGES = {
    "mistral": {"sliding_window": None},
    "gemma3": {"query_pre_attn_scalar": 32},
    "gpt_oss": {"swiglu_limit": 7.0},
}
FAMILIES = ["mistral", "smollm3", "qwen3", "qwen3_5", "gemma3", "gemma4", "phi3", "granite", "lfm2", "gpt_oss"]
FAMILIES += ["glm4_moe_lite"]  # For Ministral 3, the converter writes the whole model in place of the adapter.
NEED_A_GGUF_MODEL = ("qwen3_5", "gemma4", "glm4_moe_lite")
# The adapters' converter is a script, so each job runs it afresh in the one process.
_DRIVER = llama_cpp._DRIVER.replace(
    "script.main()",
    'runpy.run_path("convert_lora_to_gguf.py", run_name="__main__") if "--base" in sys.argv else script.main()',
).replace("import json", "import runpy, json")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root, expected, jobs = tmp_path_factory.mktemp("adapters"), {}, []
    for family in FAMILIES:
        model = families.build(family, all_experts=True, **CHANGES.get(family, {}))
        folder, adapter = root / family, root / f"{family}-lora"
        Head(model).save_inside(folder) if family in ("qwen3_5", "glm4_moe_lite") else tiny.save_model(folder, model)
        modules = dense_modules(model) + ["embed_tokens", "lm_head"] * (family == "mistral")
        pattern = rf"(?!.*\.experts\.)(.*\.)?({'|'.join(modules)})"
        expected[family] = reference(adapted(model, adapter, target_modules=pattern), TEXT)
        jobs += [(folder, root / f"{family}.gguf"), (adapter, root / f"{family}-lora.gguf", "--base", str(folder))]
    llama_cpp.convert(jobs, _DRIVER)
    return root, expected


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("model", "adapter"), [(".gguf", ".gguf"), (".gguf", ""), ("", ".gguf")])
def test_logits_match_peft(files, family, model, adapter):
    root, expected = files
    model, adapter = root / f"{family}{model}", root / f"{family}-lora{adapter}"
    if model.is_dir() and family in NEED_A_GGUF_MODEL:
        with pytest.raises(CheckpointError, match="must be in the adapter's kind of file"):
            load_model(model, lora=adapter)
    else:
        assert_close(logits_of(load_model(model, quant="none", lora=adapter), TEXT), expected[family], "cpu")
