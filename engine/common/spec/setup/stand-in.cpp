#include "stand-in.h"

#include "../ggml/src/ggml-backend-impl.h"
#include "../ggml/src/ggml-cuda/tree/matmul/type-list.h"
#include "ggml-tree.h"

#include <cstring>

namespace {

// as in the CUDA backend
constexpr size_t  ALIGNMENT       = 128;
constexpr int64_t N_OFFLOAD_LEAST = 32;

bool has_same_bits(ggml_backend_dev_t, const ggml_tensor * weights) {
#define IS_TYPE(id, ...) || weights->type == id
    return (false MMQ_BATCH_TYPES(IS_TYPE)) && (!ggml_is_quantized(weights->type) || weights->ne[0] % 256 == 0);
#undef IS_TYPE
}

bool takes_cache(const ggml_tensor * t) {
    return (t->ne[0] == 64 || t->ne[0] == 128 || t->ne[0] == 256) &&
           (t->type == GGML_TYPE_F16 || t->type == GGML_TYPE_Q8_0 || t->type == GGML_TYPE_Q4_0);
}

struct stand_in {
    ggml_backend_reg         reg    = {};
    ggml_backend_device      device = {};
    ggml_backend_buffer_type buft   = {};

    size_t n_free = 0;

    static stand_in & of(ggml_backend_dev_t device) { return *(stand_in *) device->context; }

    stand_in() {
        reg.api_version    = GGML_BACKEND_API_VERSION;
        reg.iface.get_name = [](ggml_backend_reg_t) {
            return "CUDA";
        };
        reg.iface.get_proc_address = [](ggml_backend_reg_t, const char * name) {
            return std::strcmp(name, "ggml_backend_same_bits") == 0 ? (void *) has_same_bits : nullptr;
        };

        buft.device         = &device;
        buft.iface.get_name = [](ggml_backend_buffer_type_t) {
            return "GeForce";
        };
        buft.iface.get_alignment = [](ggml_backend_buffer_type_t) {
            return ALIGNMENT;
        };
        buft.iface.alloc_buffer = [](ggml_backend_buffer_type_t, size_t) -> ggml_backend_buffer_t {
            return nullptr;
        };

        device.reg     = &reg;
        device.context = this;

        ggml_backend_device_i & iface = device.iface;

        iface.get_name = iface.get_description = [](ggml_backend_dev_t) {
            return "GeForce";
        };

        iface.get_type = [](ggml_backend_dev_t) {
            return GGML_BACKEND_DEVICE_TYPE_GPU;
        };
        iface.get_buffer_type = [](ggml_backend_dev_t dev) {
            return &of(dev).buft;
        };
        iface.supports_buft = [](ggml_backend_dev_t dev, ggml_backend_buffer_type_t buft) {
            return buft->device == dev;
        };
        iface.get_memory = [](ggml_backend_dev_t dev, size_t * n_free, size_t * n_total) {
            *n_free = *n_total = of(dev).n_free;
        };
        iface.get_props = [](ggml_backend_dev_t dev, ggml_backend_dev_props * props) {
            props->name = props->description = ggml_backend_dev_name(dev);
            props->type                      = ggml_backend_dev_type(dev);
            ggml_backend_dev_memory(dev, &props->memory_free, &props->memory_total);
        };
        iface.supports_op = [](ggml_backend_dev_t, const ggml_tensor * op) {
            return op->op != GGML_OP_ATTN_TREE || (takes_cache(op->src[1]) && takes_cache(op->src[2]));
        };
        iface.offload_op = [](ggml_backend_dev_t, const ggml_tensor * op) {
            const int64_t n_tokens = op->op == GGML_OP_MUL_MAT    ? op->ne[1] :
                                     op->op == GGML_OP_MUL_MAT_ID ? op->ne[2] :
                                                                    ggml_nrows(op);

            return op->op != GGML_OP_GET_ROWS && n_tokens >= N_OFFLOAD_LEAST;
        };
        iface.init_backend = [](ggml_backend_dev_t dev, const char *) {
            static ggml_guid guid = { 's', 't', 'a', 'n', 'd', '-', 'i', 'n' };

            auto * backend = new ggml_backend{ &guid, {}, dev, nullptr };

            backend->iface.get_name = [](ggml_backend_t self) {
                return ggml_backend_dev_name(self->device);
            };
            backend->iface.free = [](ggml_backend_t self) {
                delete self;
            };
            return backend;
        };
    }
};

}  // namespace

ggml_backend_dev_t common_spec_stand_in(size_t n_free) {
    static stand_in card;

    card.n_free = n_free;
    return &card.device;
}
