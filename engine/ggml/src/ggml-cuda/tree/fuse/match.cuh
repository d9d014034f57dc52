#pragma once

// Finds the runs of steps that mmq-batch can compute.

#include "match-experts.cuh"

// RMS_NORM, MUL
static bool match_norm(node_cursor & nodes, mmq_batch_step & step) {
    step.norm = nodes.take(GGML_OP_RMS_NORM);
    if (!step.norm) {
        return false;
    }
    step.op          = MMQ_BATCH_OP_NORM;
    step.a           = step.norm->src[0];
    step.activations = nodes.take(GGML_OP_MUL);
    step.weight      = other_operand(step.activations, step.norm);
    step.elided      = { step.norm, step.activations };
    return step.weight && step.weight->type == GGML_TYPE_F32 && ggml_is_contiguous(step.weight) &&
           ggml_is_vector(step.weight) && step.weight->ne[0] == step.norm->ne[0];
}

// ADD, RMS_NORM, MUL
static bool match_add_norm(node_cursor & nodes, mmq_batch_step & step) {
    step.sum = nodes.take(GGML_OP_ADD);
    if (!step.sum || !match_norm(nodes, step) || step.a != step.sum) {
        return false;
    }
    step.op = MMQ_BATCH_OP_ADD_NORM;
    step.a  = step.sum->src[0];
    step.b  = step.sum->src[1];
    return ggml_is_contiguous(step.sum) && ggml_cuda_is_aligned(step.sum, 16);
}

// RMS_NORM, MUL, SILU, MUL
static bool match_gated_norm(node_cursor & nodes, mmq_batch_step & step) {
    if (!match_norm(nodes, step)) {
        return false;
    }
    const ggml_tensor * gate = nodes.take(GGML_OP_UNARY);
    const ggml_tensor * mul  = nodes.take(GGML_OP_MUL);
    if (!is_unary(gate, GGML_UNARY_OP_SILU) || other_operand(mul, gate) != step.activations) {
        return false;
    }
    step.op          = MMQ_BATCH_OP_GATED_NORM;
    step.b           = gate->src[0];
    step.activations = mul;
    step.elided.insert(step.elided.end(), { gate, mul });
    return step.norm->ne[0] >= 32 && QK_K % step.norm->ne[0] == 0;
}

// GLU
static bool match_swiglu(node_cursor & nodes, mmq_batch_step & step) {
    const ggml_tensor * glu = nodes.take(GGML_OP_GLU);
    if (!is_swiglu(glu)) {
        return false;
    }
    step.op          = MMQ_BATCH_OP_SILU;
    step.a           = glu->src[1];
    step.b           = glu->src[0];
    step.activations = glu;
    step.elided      = { glu };
    return true;
}

// optionally CONT, then SIGMOID, MUL
static bool match_sigmoid_gate(node_cursor & nodes, mmq_batch_step & step) {
    const ggml_tensor * cont = nodes.take(GGML_OP_CONT);
    const ggml_tensor * gate = nodes.take(GGML_OP_UNARY);
    if (!is_unary(gate, GGML_UNARY_OP_SIGMOID) || (cont && gate->src[0] != cont)) {
        return false;
    }
    step.op          = MMQ_BATCH_OP_SIGMOID;
    step.activations = nodes.take(GGML_OP_MUL);
    step.a           = other_operand(step.activations, gate);
    step.b           = cont ? cont->src[0] : gate->src[0];
    step.elided      = { gate, step.activations };
    if (cont) {
        step.elided.push_back(cont);
    }
    return step.a;
}

static bool match_no_prologue(node_cursor &, mmq_batch_step &) {
    return true;
}

// The supported MUL_MAT nodes that come next and have the same activations.
static bool match_products(node_cursor & nodes, mmq_batch_step & step) {
    while (step.products.size() < MMQ_BATCH_MAX_MATRICES) {
        node_cursor         ahead = nodes;
        const ggml_tensor * node  = ahead.take(GGML_OP_MUL_MAT);
        if (!node || !mmq_batch_can_multiply(node) ||
            (!step.products.empty() && node->src[1] != step.products[0]->src[1])) {
            break;
        }
        step.products.push_back(node);
        nodes = ahead;
    }
    if (std::none_of(step.products.begin(), step.products.end(), mmq_batch_is_wanted)) {
        return false;
    }

    const ggml_tensor * y = step.products[0]->src[1];
    if (step.op == MMQ_BATCH_OP_COPY) {
        step.a = y;
        return true;
    }
    return without_reshapes(y) == step.activations;
}

static bool is_view_of(const ggml_tensor * t, const ggml_tensor * base) {
    return t && (t == base || t->view_src == base);
}

// Whether nothing outside the nodes [first, end) can see t, directly or through a view.
static bool is_private(const ggml_cgraph * cgraph, const int first, const int end, const ggml_tensor * t) {
    int uses = 0;
    for (int i = first; i < end; ++i) {
        const ggml_tensor * node = cgraph->nodes[i];
        if (is_view_of(node, t)) {
            if (node->flags & GGML_TENSOR_FLAG_OUTPUT) {
                return false;
            }
            uses += ggml_node_get_use_count(cgraph, i);
        }
        for (const ggml_tensor * src : node->src) {
            uses -= is_view_of(src, t);
        }
    }
    return uses == 0 && !t->view_src;
}

static bool is_valid(const mmq_batch_step & step, const ggml_cgraph * cgraph, const int first, const int end) {
    // The size check also rules out broadcasting.
    for (const ggml_tensor * operand : { step.a, step.b }) {
        if (operand && !mmq_batch_columns(operand, step.nvalues(), step.ncols())) {
            return false;
        }
    }
    if (step.norm && step.op != MMQ_BATCH_OP_GATED_NORM && step.norm->ne[0] != step.nvalues()) {
        return false;
    }
    return std::all_of(step.elided.begin(), step.elided.end(), [&](const ggml_tensor * t) {
        return is_private(cgraph, first, end, t) && !is_view_of(step.a, t) && !is_view_of(step.b, t) &&
               !is_view_of(step.weight, t);
    });
}

static std::optional<mmq_batch_step> match_step(node_cursor & nodes) {
    for (const auto match_prologue :
         { match_no_prologue, match_add_norm, match_norm, match_gated_norm, match_swiglu, match_sigmoid_gate }) {
        node_cursor    after_prologue = nodes;
        mmq_batch_step prologue;
        if (!match_prologue(after_prologue, prologue)) {
            continue;
        }
        for (const auto match_rest : { match_mixture, match_products }) {
            node_cursor    ahead = after_prologue;
            mmq_batch_step step  = prologue;
            if (match_rest(ahead, step) && is_valid(step, nodes.cgraph, nodes.next, ahead.next)) {
                nodes = ahead;
                return step;
            }
        }
    }
    return std::nullopt;
}

// Whether step is the only reader of the results of the step before it, which starts at node first.
static bool can_read_partials(const mmq_batch_step & step,
                              const mmq_batch_step & before,
                              const ggml_cgraph *    cgraph,
                              const int              first,
                              const int              end) {
    const std::vector<const ggml_tensor *> results = before.results();
    for (int i = first; i < end; ++i) {
        const ggml_tensor * t = cgraph->nodes[i];
        if (std::find(results.begin(), results.end(), t) == results.end()) {
            continue;
        }
        const int nreaders = step.op == MMQ_BATCH_OP_COPY ? step.products.size() : 1;
        if ((t != step.a && t != step.b) || t->ne[0] != step.nvalues() || !ggml_node_has_n_uses(cgraph, i, nreaders)) {
            return false;
        }
    }
    return true;
}

// The longest run that starts at the cursor.
static std::vector<mmq_batch_step> match_run(node_cursor & nodes) {
    std::vector<mmq_batch_step> steps;

    int first        = nodes.next;
    int first_before = nodes.next;
    while (std::optional<mmq_batch_step> step = match_step(nodes)) {
        step->reads_partials =
            !steps.empty() && can_read_partials(*step, steps.back(), nodes.cgraph, first_before, first);
        steps.push_back(std::move(*step));
        first_before = first;
        first        = nodes.next;
    }
    return steps;
}
