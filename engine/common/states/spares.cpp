#include "spares.h"

#include "huge-pages.h"

static constexpr size_t N_SPARES = 2;

template <typename bytes> static void make_room(bytes & data, size_t size) {
    common_reserve_state(data, size);
    data.assign(size, 1);  // zeros could become a calloc, which touches nothing
    data.clear();
}

template <typename bytes> static size_t settle(bytes & data) {
    if (data.capacity() > data.size() + data.size() / 8) {
        data.shrink_to_fit();
    }
    return data.size();
}

std::shared_ptr<common_prompt_checkpoint> common_checkpoint_spares::take() {
    if (spares.empty()) {
        return std::make_shared<common_prompt_checkpoint>();
    }

    auto spare = std::move(spares.front());
    spares.pop_front();
    return spare.get();
}

void common_checkpoint_spares::replace(common_prompt_checkpoint & filled) {
    const auto prepare = [n_tgt = settle(filled.data_tgt), n_dft = settle(filled.data_dft),
                          n_spec = settle(filled.data_spec)] {
        auto spare = std::make_shared<common_prompt_checkpoint>();

        make_room(spare->data_tgt, n_tgt);
        make_room(spare->data_dft, n_dft);
        make_room(spare->data_spec, n_spec);
        return spare;
    };

    while (spares.size() < N_SPARES) {
        spares.push_back(std::async(std::launch::async, prepare));
    }
}
