#include "noise.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

// the finaliser of SplitMix64, in which every bit of the input moves every bit of the result
static uint64_t mix(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

double common_tree_noise::uniform(int32_t depth, llama_token token, uint32_t attempt) const {
    constexpr uint64_t step = 0x9e3779b97f4a7c15;

    const uint64_t draw = mix(mix(key + step * (n_accepted + depth)) + step * attempt);

    return ((mix(draw + step * (uint64_t) token) >> 12) + 0.5) * 0x1p-52;
}

float common_tree_noise::gumbel(int32_t depth, llama_token token) const {
    return -std::log(-std::log(uniform(depth, token)));
}

namespace {

// Follows 'dist', which has set the probabilities, and chooses again.
struct noisy_sampler {
    common_tree_noise noise;
    uint32_t          attempt = 0;

    static noisy_sampler & of(const llama_sampler * smpl) { return *(noisy_sampler *) smpl->ctx; }

    // log(p) + gumbel is largest where p/-log(u) is. Since -log(u) >= 1 - u, few tokens need the logarithm.
    void choose(llama_token_data_array & candidates) {
        double best = 0.0;
        for (size_t i = 0; i < candidates.size; ++i) {
            const double p = candidates.data[i].p;
            const double u = noise.uniform(0, candidates.data[i].id, attempt);

            if (p > best * (1.0 - u) && p / -std::log(u) > best) {
                best                = p / -std::log(u);
                candidates.selected = i;
            }
        }
        attempt++;
    }

    static llama_sampler * make(const noisy_sampler & state) {
        static llama_sampler_i iface = [] {
            llama_sampler_i result = {};

            result.name = [](const llama_sampler *) {
                return NAME;
            };
            result.accept = [](llama_sampler * smpl, llama_token) {
                of(smpl).noise.n_accepted++;
                of(smpl).attempt = 0;
            };
            result.apply = [](llama_sampler * smpl, llama_token_data_array * candidates) {
                of(smpl).choose(*candidates);
            };
            result.clone = [](const llama_sampler * smpl) {
                return make(of(smpl));
            };
            result.free = [](llama_sampler * smpl) {
                delete &of(smpl);
            };
            return result;
        }();

        return llama_sampler_init(&iface, new noisy_sampler(state));
    }

    static constexpr const char * NAME = "gumbel";
};

// null unless the chain's last sampler has that name
llama_sampler * last_if(llama_sampler * chain, const char * name) {
    const int32_t   n    = llama_sampler_chain_n(chain);
    llama_sampler * last = n > 0 ? llama_sampler_chain_get(chain, n - 1) : nullptr;

    return last && strcmp(llama_sampler_name(last), name) == 0 ? last : nullptr;
}

}  // namespace

void common_tree_add_noise(llama_sampler * chain, uint64_t key) {
    if (last_if(chain, "dist")) {
        llama_sampler_chain_add(chain, noisy_sampler::make({ { key, 0 } }));
    }
}

std::optional<common_tree_noise> common_tree_noise_of(llama_sampler * chain) {
    const llama_sampler * last = last_if(chain, noisy_sampler::NAME);

    return last ? std::optional(noisy_sampler::of(last).noise) : std::nullopt;
}

std::vector<common_tree_foresight::features> common_tree_foresight::features_of(const common_tree_lattice::row & row,
                                                                                const common_tree_noise &        noise,
                                                                                const common_tree::node & parent) {
    constexpr float prob_min = 1e-7f;

    const float near = 1.0f / (1 + parent.depth);

    std::vector<features> all;
    all.reserve(row.candidates.size() + 1);

    float rest = 1.0f;
    for (const auto & c : row.candidates) {
        // Calibration leaves next to nothing behind a sure candidate, but enough noise can lift any.
        const auto & best = row.candidates[0];
        const float  prob = std::max(c.prob, best.raw > 0.0f ? c.raw * best.prob / best.raw : 0.0f);

        const float log_prob = std::log(std::max(prob, prob_min));
        const float gumbel   = noise.gumbel(parent.depth, c.token);
        const bool  repeats  = parent.depth > 0 && c.token == parent.token;

        all.push_back({ log_prob, gumbel, 0.0f, near * gumbel, 0.0f, parent.drift * log_prob, 0.0f, (float) repeats });
        rest -= prob;
    }

    const float log_rest = std::log(std::max(rest, 0.005f));

    all.push_back({ log_rest, 0.0f, 1.0f, 0.0f, near, parent.drift * log_rest, parent.drift, 0.0f });
    return all;
}

std::vector<float> common_tree_foresight::chances(const std::vector<features> & all, const features & weights) {
    std::vector<float> result;
    for (const features & f : all) {
        result.push_back(std::exp(std::inner_product(f.begin(), f.end(), weights.begin(), 0.0f)));
    }

    const float sum = std::accumulate(result.begin(), result.end(), 0.0f);
    for (float & chance : result) {
        chance /= sum;
    }
    return result;
}

common_tree_lattice::row common_tree_foresight::apply(const common_tree_lattice::row & row,
                                                      const common_tree_noise &        noise,
                                                      const common_tree::node &        parent) const {
    const std::vector<float> probs = chances(features_of(row, noise, parent), weights[row.ignores_path()]);

    common_tree_lattice::row result = row;
    for (size_t i = 0; i < result.candidates.size(); ++i) {
        result.candidates[i].prob = probs[i];
    }
    std::stable_sort(result.candidates.begin(), result.candidates.end(),
                     [](const auto & a, const auto & b) { return a.prob > b.prob; });
    return result;
}

void common_tree_foresight::learn(const common_tree_lattice::row & row,
                                  const common_tree_noise &        noise,
                                  const common_tree::node &        parent,
                                  llama_token                      token) {
    constexpr float    step  = 0.005f;
    constexpr features reach = { 0.5f, 1.0f, 2.5f, 1.0f, 2.5f, 0.15f, 2.5f, 2.5f };  // from the first weights

    const features & first = FIRST_WEIGHTS[row.ignores_path()];
    features &       own   = weights[row.ignores_path()];

    const std::vector<features> all   = features_of(row, noise, parent);
    const std::vector<float>    probs = chances(all, own);

    const auto *     found = row.find(token);
    const features & seen  = found ? all[found - row.candidates.data()] : all.back();

    // up the gradient of the log-likelihood
    for (size_t k = 0; k < N_FEATURES; ++k) {
        float expected = 0.0f;
        for (size_t i = 0; i < all.size(); ++i) {
            expected += probs[i] * all[i][k];
        }
        own[k] = std::clamp(own[k] + step * (seen[k] - expected), first[k] - reach[k], first[k] + reach[k]);
    }
}
