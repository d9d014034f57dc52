#pragma once

// Finds a whole mixture of experts as Qwen's models build it: a softmax router whose best weights are normalized, SwiGLU
// experts, and optionally a shared expert of the same width behind a sigmoid gate.

#include "../matmul/experts.cuh"
#include "step.cuh"

// Takes the next node if it has this op and its first operand is src, or a reshape of it.
static const ggml_tensor * take_reader(node_cursor & nodes, const ggml_op op, const ggml_tensor * src) {
    const ggml_tensor * node = src ? nodes.take(op) : nullptr;
    return node && without_reshapes(node->src[0]) == src ? node : nullptr;
}

static bool mmq_batch_can_read_experts(const ggml_tensor * x) {
    return mmq_batch_can_read(x) && ggml_is_quantized(x->type) && x->ne[1] % 2 == 0 &&
           x->ne[2] <= MMQ_BATCH_MAX_EXPERTS;
}

// Whether mmq_batch_mul_experts can compute this MUL_MAT_ID node by itself.
static bool mmq_batch_can_multiply_experts(const ggml_tensor * dst) {
    const ggml_tensor * y   = dst->src[1];
    const ggml_tensor * ids = dst->src[2];

    return mmq_batch_can_read_experts(dst->src[0]) && !ggml_is_empty(dst) && ids->nb[0] == sizeof(int32_t) &&
           ids->ne[0] <= MMQ_BATCH_MAX_USED && ids->ne[1] <= MMQ_BATCH_MAX_COLS &&
           (y->ne[1] == 1 || y->ne[1] == ids->ne[0]) && mmq_batch_columns(y, y->ne[0], ggml_nrows(y)) &&
           dst->type == GGML_TYPE_F32 && ggml_is_contiguous(dst) && ggml_cuda_is_aligned(dst, 8);
}

// Takes the next node if it multiplies y by quantized weights: by the experts of ids, or by one matrix if that is null.
static const ggml_tensor * take_product(node_cursor & nodes, const ggml_tensor * y, const ggml_tensor * ids) {
    node_cursor         ahead = nodes;
    const ggml_tensor * node  = ahead.take(ids ? GGML_OP_MUL_MAT_ID : GGML_OP_MUL_MAT);
    if (!node || without_reshapes(node->src[1]) != y || node->src[2] != ids ||
        !mmq_batch_can_read_experts(node->src[0]) || (!ids && !mmq_batch_can_multiply(node))) {
        return nullptr;
    }
    nodes = ahead;
    return node;
}

// The products for gate and up, as two nodes or as one, and GLU. Returns the last, or null and takes nothing.
static const ggml_tensor * take_gate_up(node_cursor &       nodes,
                                        const ggml_tensor * y,
                                        const ggml_tensor * ids,
                                        mmq_batch_ffn &     ffn) {
    node_cursor         ahead  = nodes;
    const ggml_tensor * first  = take_product(ahead, y, ids);
    const ggml_tensor * second = take_product(ahead, y, ids);
    const ggml_tensor * glu    = ahead.take(GGML_OP_GLU);
    if (!first || !is_swiglu(glu) || first->src[0]->ne[0] != y->ne[0]) {
        return nullptr;
    }

    const ggml_tensor * gate = glu->src[0];
    const ggml_tensor * up   = glu->src[1];

    const auto is_half = [&](const ggml_tensor * t, const int half) {
        return t->op == GGML_OP_VIEW && t->src[0] == first && ggml_are_same_stride(t, first) &&
               2 * t->ne[0] == first->ne[0] && 2 * ggml_nelements(t) == ggml_nelements(first) &&
               t->view_offs == half * t->ne[0] * sizeof(float);
    };
    if (second && other_operand(glu, first) == second) {
        ffn = { gate->src[0], up->src[0], nullptr, 0 };
    } else if (!second && is_half(gate, 0) && is_half(up, 1)) {
        ffn = { first->src[0], first->src[0], nullptr, up->ne[0] };
    } else {
        return nullptr;
    }
    nodes = ahead;
    return glu;
}

// SOFT_MAX, ARGSORT, GET_ROWS, SUM_ROWS, CLAMP, DIV. Returns the weights, and sets ids to the chosen experts.
static const ggml_tensor * take_routing(node_cursor &        nodes,
                                        const ggml_tensor *  logits,
                                        const ggml_tensor *& ids,
                                        mmq_batch_mixture &  mixture) {
    const ggml_tensor * probs = take_reader(nodes, GGML_OP_SOFT_MAX, logits);
    if (!probs || probs->src[1] || probs->src[2] || !ggml_are_same_shape(probs, logits) ||
        ggml_get_op_params_f32(probs, 0) != 1.0f) {
        return nullptr;
    }
    const ggml_tensor * order   = nodes.take(GGML_OP_ARGSORT, GGML_TYPE_I32);
    const ggml_tensor * best    = take_reader(nodes, GGML_OP_GET_ROWS, probs);
    const ggml_tensor * sum     = take_reader(nodes, GGML_OP_SUM_ROWS, best);
    const ggml_tensor * clamp   = take_reader(nodes, GGML_OP_CLAMP, sum);
    const ggml_tensor * weights = clamp ? take_reader(nodes, GGML_OP_DIV, best) : nullptr;
    if (!order || !weights || order->src[0] != probs || ggml_get_op_params_i32(order, 0) != GGML_SORT_ORDER_DESC ||
        weights->src[1] != clamp || ggml_get_op_params_f32(clamp, 1) < 1.0f) {
        return nullptr;
    }

    ids             = best->src[1];
    mixture.nused   = ids->ne[0];
    mixture.min_sum = ggml_get_op_params_f32(clamp, 0);

    const bool is_top = ids->op == GGML_OP_VIEW && ids->src[0] == order && ids->view_offs == 0 &&
                        ids->nb[1] == order->nb[1] && ids->ne[1] == logits->ne[1];
    return is_top && best->ne[0] == 1 && sum->src[0]->ne[0] == ids->ne[0] && weights->ne[0] == ids->ne[0] ? weights :
                                                                                                            nullptr;
}

// MUL by the weights, then an ADD for each expert after the first.
static const ggml_tensor * take_weighted_sum(node_cursor &       nodes,
                                             const ggml_tensor * down,
                                             const ggml_tensor * weights) {
    const ggml_tensor * weighted = nodes.take(GGML_OP_MUL);
    if (!weighted || weighted->src[0] != down || without_reshapes(weighted->src[1]) != weights ||
        weighted->src[1]->ne[0] != 1 || weighted->src[1]->ne[1] != down->ne[1]) {
        return nullptr;
    }

    const auto is_slot = [&](const ggml_tensor * t, const int slot) {
        return t->op == GGML_OP_VIEW && t->src[0] == weighted && t->view_offs == slot * weighted->nb[1] &&
               ggml_is_matrix(t) && t->ne[0] == down->ne[0] && t->ne[1] == down->ne[2] && t->nb[1] == weighted->nb[2];
    };

    const ggml_tensor * sum = nullptr;
    for (int slot = 1; slot < down->ne[1]; ++slot) {
        const ggml_tensor * add = nodes.take(GGML_OP_ADD);
        if (!add || !(sum ? add->src[0] == sum : is_slot(add->src[0], 0)) || !is_slot(add->src[1], slot)) {
            return nullptr;
        }
        sum = add;
    }
    return sum;
}

// The shared expert from its down projection on: MUL_MAT, the gate's MUL_MAT, SIGMOID, MUL, and ADD to the others' sum.
static bool match_shared_expert(node_cursor & nodes, const ggml_tensor * hidden, mmq_batch_step & step) {
    mmq_batch_mixture & mixture = *step.mixture;

    const ggml_tensor * down  = take_product(nodes, hidden, nullptr);
    const ggml_tensor * logit = nodes.take(GGML_OP_MUL_MAT);
    if (!down || !logit || logit->src[1] != step.activations || logit->ne[0] != 1 || !mmq_batch_can_multiply(logit)) {
        return false;
    }
    const ggml_tensor * gate  = nodes.take(GGML_OP_UNARY);
    const ggml_tensor * gated = nodes.take(GGML_OP_MUL);
    const ggml_tensor * sum   = nodes.take(GGML_OP_ADD);
    if (!is_unary(gate, GGML_UNARY_OP_SIGMOID) || gate->src[0] != logit || other_operand(gated, gate) != down ||
        other_operand(sum, gated) != mixture.dst || !ggml_are_same_shape(down, mixture.dst)) {
        return false;
    }
    mixture.shared.down = down->src[0];
    mixture.dst         = sum;
    step.products.push_back(logit);
    return mixture.shared.down->ne[0] == mixture.routed.down->ne[0] && hidden->ne[0] == mixture.routed.down->ne[0];
}

// Follows a prologue, from the router's MUL_MAT on.
static bool match_mixture(node_cursor & nodes, mmq_batch_step & step) {
    const int           first  = nodes.next;
    const ggml_tensor * logits = nodes.take(GGML_OP_MUL_MAT);
    if (!logits || !ggml_is_matrix(logits) || !mmq_batch_can_multiply(logits)) {
        return false;
    }
    const ggml_tensor * y = logits->src[1];
    if (step.op == MMQ_BATCH_OP_COPY) {
        step.a = step.activations = y;
    } else if (y != step.activations) {
        return false;
    }
    step.products = { logits };

    mmq_batch_mixture & mixture = step.mixture.emplace();

    const ggml_tensor * ids     = nullptr;
    const ggml_tensor * weights = take_routing(nodes, logits, ids, mixture);
    const ggml_tensor * hidden  = weights ? take_gate_up(nodes, y, ids, mixture.routed) : nullptr;
    if (!hidden) {
        return false;
    }

    // The backend may have moved the shared expert's first half to here.
    const ggml_tensor * moved = take_gate_up(nodes, y, nullptr, mixture.shared);

    const ggml_tensor * down = take_product(nodes, hidden, ids);
    mixture.dst              = down && down->src[1] == hidden ? take_weighted_sum(nodes, down, weights) : nullptr;
    if (!mixture.dst) {
        return false;
    }
    mixture.routed.down = down->src[0];

    // Any other kind of shared expert is left to the steps that follow.
    node_cursor         ahead         = nodes;
    mmq_batch_step      with_shared   = step;
    const ggml_tensor * shared_hidden = moved ? moved : take_gate_up(ahead, y, nullptr, with_shared.mixture->shared);
    if (shared_hidden && match_shared_expert(ahead, shared_hidden, with_shared)) {
        nodes = ahead;
        step  = with_shared;
    } else if (moved) {
        return false;
    }

    for (int i = first; i < nodes.next; ++i) {
        const ggml_tensor * node = nodes.cgraph->nodes[i];
        if (node != mixture.dst && !node->view_src) {
            step.elided.push_back(node);
        }
    }

    const int64_t nexperts = logits->ne[0];
    for (const ggml_tensor * x : { mixture.routed.gate, mixture.routed.up, mixture.routed.down }) {
        if (x->ne[2] != nexperts) {
            return false;
        }
    }

    // With more tokens than a chunk for the average expert, upstream's wider tiles read the weights less often.
    const bool is_faster = step.ncols() * mixture.nused <= nexperts * MMQ_BATCH_GROUP_COLS;

    return (is_faster || ggml_mul_mat_wants_same_bits(logits)) && mixture.nused <= MMQ_BATCH_MAX_USED &&
           ggml_are_same_shape(mixture.dst, y) && ggml_is_contiguous(mixture.dst) &&
           ggml_cuda_is_aligned(mixture.dst, 16);
}
