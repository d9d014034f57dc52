// Advances the states of Gated DeltaNet layers along a path of recorded nodes.

#include "tree.cuh"

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

#    include "state.cuh"
#    include "ggml-impl.h"

namespace {

constexpr int THREADS    = GDN_TREE_COLUMNS * GDN_TREE_PARTS;
constexpr int MAX_LAYERS = 64;  // per launch

struct commit_layer {
    float *       state;
    float *       conv_state;
    const float * record;
};

struct commit_args {
    ggml_gdn_tree_params       p;
    const ggml_gdn_tree_path * path;
    int64_t                    slot_stride;
    commit_layer               layers[MAX_LAYERS];
};

// blockIdx.z is the layer. Blocks with y < H_v take columns of a head's state; the others take the conv state.
template <int S> __global__ void __launch_bounds__(THREADS) gdn_tree_commit(const commit_args args) {
    const ggml_gdn_tree_params & p     = args.p;
    const commit_layer           layer = args.layers[blockIdx.z];

    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    const ggml_gdn_tree_path path  = *args.path;
    const int32_t *          nodes = (const int32_t *) (args.path + 1);

    const auto record_of = [&](int i) {
        return layer.record + path.slot * args.slot_stride + nodes[i] * p.layout.size;
    };

    const int h = blockIdx.y;

    if (h >= p.H_v) {
        const int W = p.K - 1;
        const int C = p.layout.k;
        const int c = ((h - p.H_v) * gridDim.x + blockIdx.x) * THREADS + threadIdx.x;

        for (int col = 0; c < C && col < W; ++col) {
            const int i = path.n_nodes - W + col;

            layer.conv_state[((int64_t) path.row_dst * C + c) * W + col] =
                i >= 0           ? record_of(i)[c] :
                path.row_src < 0 ? 0.0f :
                                   layer.conv_state[((int64_t) path.row_src * C + c) * W + W + i];
        }
        return;
    }

    const int h_k = gdn_tree_key_head(p, h);
    const int c   = blockIdx.x * GDN_TREE_COLUMNS + threadIdx.x / GDN_TREE_PARTS;

    const auto column_in = [&](int row) {
        return layer.state + (((int64_t) row * p.H_v + h) * S + c) * S;
    };

    gdn_tree_slice<S> column;
    if (path.row_src >= 0) {
        column.load(column_in(path.row_src));
    }
#    pragma unroll 2
    for (int i = 0; i < path.n_nodes; ++i) {
        column.advance(p, record_of(i), h, h_k, c);
    }
    column.store(column_in(path.row_dst));
}

static void launch_commit(ggml_backend_cuda_context & ctx, ggml_tensor * const * ops, const int n_layers) {
    const ggml_gdn_tree_params p = gdn_tree_params(ops[0]);

    commit_args args = {};
    args.p           = p;
    args.path        = (const ggml_gdn_tree_path *) ops[0]->src[3]->data;
    args.slot_stride = ops[0]->src[2]->nb[2] / sizeof(float);
    for (int i = 0; i < n_layers; ++i) {
        args.layers[i] = { (float *) ops[i]->data, (float *) ops[i]->src[1]->data,
                           (const float *) ops[i]->src[2]->data };
    }

    const int  n_x = p.S / GDN_TREE_COLUMNS;
    const dim3 blocks(n_x, p.H_v + (p.layout.k + n_x * THREADS - 1) / (n_x * THREADS), n_layers);

    const auto kernel = p.S == 128 ? gdn_tree_commit<128> : p.S == 64 ? gdn_tree_commit<64> : gdn_tree_commit<32>;
    ggml_cuda_kernel_launch(kernel, { blocks, THREADS, 0, ctx.stream() }, args);
}

// Whether op commits the same path as `other`, to another layer of the same shape.
static bool can_share_launch(const ggml_tensor * op, const ggml_tensor * other) {
    const auto are_apart = [](const ggml_tensor * a, const ggml_tensor * b) {
        return (const char *) a->data + ggml_nbytes(a) <= b->data || (const char *) b->data + ggml_nbytes(b) <= a->data;
    };
    return op->op == other->op && (op->flags & GGML_TENSOR_FLAG_COMPUTE) && op->src[3] == other->src[3] &&
           memcmp(op->op_params, other->op_params, sizeof(ggml_gdn_tree_params)) == 0 &&
           op->src[2]->nb[2] == other->src[2]->nb[2] && are_apart(op, other) && are_apart(op->src[1], other->src[1]);
}

}  // namespace

void ggml_cuda_op_gated_delta_net_commit(ggml_backend_cuda_context & ctx, ggml_tensor * dst) {
    launch_commit(ctx, &dst, 1);
}

int ggml_cuda_gated_delta_net_commit_try_fuse(ggml_backend_cuda_context & ctx, const ggml_cgraph * cgraph, int i) {
    ggml_tensor * const * ops = cgraph->nodes + i;

    int n = 1;
    while (n < std::min(MAX_LAYERS, cgraph->n_nodes - i) &&
           std::all_of(ops, ops + n, [&](const ggml_tensor * op) { return can_share_launch(ops[n], op); })) {
        ++n;
    }
    if (n > 1) {
        launch_commit(ctx, ops, n);
    }
    return n - 1;
}

#else

void ggml_cuda_op_gated_delta_net_commit(ggml_backend_cuda_context &, ggml_tensor *) {
    GGML_ABORT("not supported on HIP and MUSA");
}

int ggml_cuda_gated_delta_net_commit_try_fuse(ggml_backend_cuda_context &, const ggml_cgraph *, int) {
    return 0;
}

#endif  // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
