#!/usr/bin/env bash
# Apply the upstream series to a clean pin with `git am`, build every commit for the CPU, and compare the results of
# upstream's tests that need no download before and after. Takes about an hour on 2 cores. Needs the work trees.
set -euo pipefail
cd "$(dirname "$0")/.."

out=$PWD/build/series
rm -rf "$out"
python3 -m tools.worktree series "$out/patches" llama.cpp
pin=$(sed -n 's/^base-commit: //p' "$out"/patches/llama.cpp/0001-*)

git init --quiet "$out/tree"
git -C "$out/tree" fetch --quiet --depth=1 "$PWD/work/llama.cpp" "$pin"
cd "$out/tree"
git checkout --quiet "$pin"

# Only ggml is optimised: that halves the time, and the tests spend theirs there.
echo 'add_compile_options(-O2)' >"$out/optimise.cmake"
cmake -S . -B "$out/build" -G Ninja -DCMAKE_BUILD_TYPE=None -DCMAKE_PROJECT_ggml_INCLUDE="$out/optimise.cmake" \
    -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_APP=OFF -DGGML_RPC=ON >/dev/null

build() {
    cmake --build "$out/build" --target "$@" >"$out/build.log" 2>&1 || { tail -40 "$out/build.log"; exit 1; }
}

downloads='download|thread-safety|eval-callback|arg-parser|ggml-vocabs'

# run_tests NAME: one line per test, with its verdict
run_tests() {
    build all
    ctest --test-dir "$out/build" -j 2 -LE 'model|python' -E "$downloads" \
        --output-log "$out/$1.log" >/dev/null || true
    sed -nE 's/.* Test +#[0-9]+: ([^ ]+) [ .*]*([A-Za-z]+).*/\1 \2/p' "$out/$1.log" | sort >"$out/$1.txt"
    echo "$1: $(grep -c ' Passed$' "$out/$1.txt") of $(wc -l <"$out/$1.txt") tests pass"
}

run_tests before

for patch in "$out"/patches/llama.cpp/*.patch; do
    git -c user.name=check -c user.email=check@example.invalid am --quiet "$patch"
    # the libraries, the server, and the tests and examples that this commit touches
    touched=$(git diff --name-only HEAD~ | sed -nE -e 's#^tests/(test-[a-z-]+)\.cpp$#\1#p' \
        -e 's#^tests/llama-context/.*#test-llama-context#p' -e 's#^examples/([a-z-]+)/.*#llama-\1#p')
    build llama-server $touched
    echo "builds: $(git log -1 --format=%s)"
done

run_tests after

# Every earlier verdict stands, and every new test passes.
if comm -3 "$out/before.txt" "$out/after.txt" | grep -v $'^\t.* Passed$'; then
    exit 1
fi
