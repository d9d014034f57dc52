"""Files of prompts, as people and their editors save them."""

import json

import pytest

from llama_cpp.dflash.bench.prompts import MAX_FILE_BYTES, MAX_PROMPT_CHARACTERS, read_prompts

CHAT = [{"role": "user", "content": "Hi"}]
RECORDS = ["one\u2028", {"prompt": "two é\n", "id": 2}, {"messages": CHAT}]
PROMPTS = ["one\u2028", "two é\n", CHAT]
LINES = "\n\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)
FILES = {
    "a.txt": ('  one\n\n[1] two é\n"three"\n', ["  one", "[1] two é", '"three"']),
    "a.jsonl": (LINES, PROMPTS),
    "lines.JSON": (LINES, PROMPTS),
    "array.json": (json.dumps(RECORDS), PROMPTS),
    "indented.json": (json.dumps(RECORDS, indent=2), PROMPTS),
    "chat.json": (json.dumps(CHAT), [CHAT]),
}


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_ordinary_files(tmp_path, encoding, line_end):
    for name, (text, prompts) in FILES.items():
        (tmp_path / name).write_bytes(text.replace("\n", line_end).encode(encoding))
        assert read_prompts(tmp_path / name) == prompts


@pytest.mark.parametrize(
    ("name", "content", "error"),
    [
        ("a.jsonl", b"\n", "no prompts"),
        ("a.json", b"[]", "no prompts"),
        ("a.jsonl", b'"a"\n\n{', "line 3"),
        ("a.jsonl", b'"a"\n{"text": "a"}', "line 2"),
        ("a.json", b'[{"prompt": "a"}, {"text": "a"}]', "item 2"),
        ("a.jsonl", b'{"messages": [{"content": "a"}]}', '"role"'),
        ("a.json", b"[" * 10**5, "nested too deeply"),
        ("a.txt", b"\xe9", "not UTF-8"),
        ("a.txt", b"GGUF\3\0\0\0", "not text"),
        ("a.txt", b'{"prompt": "a"}\n{"prompt": "b"}', "name it .jsonl"),
        ("a.jsonl.bak", json.dumps(RECORDS[1:], indent=2).encode(), "name it .jsonl"),
        ("a", b'["a", "b"]', "name it .jsonl"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused(tmp_path, name, content, error):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=error):
        read_prompts(tmp_path / name)


def test_limits(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("a\n" + "b" * (MAX_PROMPT_CHARACTERS + 1))
    with pytest.raises(ValueError, match=r"line 2: .* the limit is 2,000,000"):
        read_prompts(path)
    with path.open("ab") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(ValueError, match="over 64 MiB"):
        read_prompts(path)
