"""The patched work trees of llama.cpp and llama-cpp-python; see docs/contributing.md."""
