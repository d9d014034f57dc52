"""llama-cpp-python's own tests, run on this package. Where any model of a kind will do, they get a small local one."""

import importlib.util

import demo_models
import llamas
import pytest

# These check the very words or embeddings of a published model.
NEED_DOWNLOADS = {
    "test_real_model": "lmstudio-community/Qwen3.5-0.8B-GGUF",
    "test_real_llama": "lmstudio-community/Qwen3.5-0.8B-GGUF",
    "test_real_llama_repeated_prompt_cache": "lmstudio-community/Qwen3.5-0.8B-GGUF",
    "test_real_llama_embeddings": "CompendiumLabs/bge-small-en-v1.5-gguf",
}


@pytest.fixture
def llama_cpp_transformer_model_path():
    return str(llamas.random_model("llama"))


@pytest.fixture
def llama_cpp_recurrent_model_path():
    return str(llamas.random_model("mamba"))


@pytest.fixture
def llama_cpp_hybrid_model_path():
    return str(demo_models.target_f32())


def upstream_tests():
    paths = sorted((llamas.WORK / "llama-cpp-python" / "tests").glob("test_*.py"))
    assert paths, "run `python -m tools.worktree make` first"
    for path in paths:
        spec = importlib.util.spec_from_file_location("upstream_" + path.stem, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        module.MODEL = str(llamas.WORK / "llama.cpp" / "models" / "ggml-vocab-llama-spm.gguf")
        for name, test in vars(module).items():
            if name in NEED_DOWNLOADS:
                yield name, pytest.mark.skip(reason=f"needs {NEED_DOWNLOADS[name]}")(test)
            elif name.startswith("test_"):
                yield name, test


globals().update(upstream_tests())
