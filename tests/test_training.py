"""The demo models' quality, and the parts of their training that could go wrong unnoticed."""

import itertools

import demo_models
import pytest
from gguf_edit import GGUFFile

from training import evaluate


def test_trees_beat_the_chain_on_held_out_prompts():
    """A sample of what `python -m training.evaluate` measures in full."""
    prompts = demo_models.prompts()[::5]
    (chain, _), (tree, _) = (evaluate.measure(prompts, budget, 0.6, 48) for budget in (0, 23))
    assert min(chain.outputs, tree.outputs) >= 6
    assert chain.tokens_per_round >= 2
    assert tree.tokens_per_round >= 1.15 * chain.tokens_per_round


def test_loops_are_recognised():
    assert evaluate.loops([*range(50), *[1, 2, 3] * 12])
    assert not evaluate.loops([*range(31), *range(31)])


def test_fast_delta_rule_equals_transformers():
    torch = pytest.importorskip("torch")
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

    from training import delta_rule

    torch.manual_seed(0)
    inputs = [*torch.randn(3, 2, 71, 3, 8), -torch.rand(2, 71, 3) / 4, torch.rand(2, 71, 3)]
    expected = torch_recurrent_gated_delta_rule(*inputs, output_final_state=True, use_qk_l2norm_in_kernel=True)
    head, state = delta_rule.chunked(*(x[:, :70] for x in inputs))
    last, state = delta_rule.step(*(x[:, 70:] for x in inputs), initial_state=state)
    torch.testing.assert_close((torch.cat([head, last], dim=1), state), expected)


def test_training_pass_equals_drafting_one_block_at_a_time():
    torch = pytest.importorskip("torch")
    model = pytest.importorskip("dflash.model")
    from training.draft import draft_blocks

    target, draft = demo_models.reference_pair()
    tokens, anchors = torch.arange(300, 340)[None], [30, 9]
    together, _ = draft_blocks(draft, target, tokens, torch.tensor([anchors]))
    states = target(tokens, output_hidden_states=True).hidden_states
    for logits, anchor in zip(together[0], anchors):
        block = torch.tensor([[tokens[0, anchor], *itertools.repeat(draft.mask_token_id, 15)]])
        hidden = draft(
            position_ids=torch.arange(anchor + 16)[None],
            noise_embedding=target.model.embed_tokens(block),
            target_hidden=model.extract_context_feature(states, draft.target_layer_ids)[:, :anchor],
        )
        torch.testing.assert_close(logits, target.lm_head(hidden[0, 1:]), atol=1e-3, rtol=0)


def test_unrolled_head_equals_drafting_one_token_at_a_time():
    torch = pytest.importorskip("torch")
    from training.mtp import KeysAndValues, unroll

    target, head = demo_models.reference_pair()[0], demo_models.reference_head()
    tokens, positions, first = torch.arange(300, 324)[None], torch.arange(24), 8
    together, _ = unroll(head, target, tokens, first, 4)
    before = torch.nn.functional.pad(target.model(tokens).last_hidden_state, (0, 0, 1, 0))
    for anchor in (first, 13, 20):
        cache, span = KeysAndValues(), slice(anchor + 1)
        state = before[:, span]
        for logits in together[0, anchor - first]:
            state = head(target, tokens[:, span], state, positions[span], cache)[:, -1:]
            torch.testing.assert_close(logits, target.lm_head(state[0, 0]), atol=1e-3, rtol=0)
            span = slice(span.stop, span.stop + 1)


def test_the_head_is_right_at_depth():
    torch = pytest.importorskip("torch")
    from training.acceptance import head_runs
    from training.target import continue_prompts

    target, vocabulary = demo_models.reference_pair()[0], GGUFFile.load(demo_models.TARGET)["tokenizer.ggml.tokens"]
    torch.manual_seed(0)
    prompts = torch.full((8, 1), vocabulary.index("def"))
    tokens = continue_prompts(target, prompts, torch.full((8,), 0.6), 56)
    runs = head_runs(demo_models.reference_head(), target, tokens, 8)
    for depth in range(4):
        assert (runs > depth).sum() >= 0.5 * (runs >= depth).sum() > 0


def test_the_heads_file_shares_the_targets_tensors():
    target, head = GGUFFile.load(demo_models.TARGET), GGUFFile.load(demo_models.MTP)
    assert target.tensors.keys() & head.tensors.keys() == {"token_embd.weight", "output_norm.weight"}
    for name in ("token_embd.weight", "output_norm.weight"):
        assert (head.values(name) == target.values(name)).all()
