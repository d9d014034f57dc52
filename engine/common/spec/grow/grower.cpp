#include "grower.h"

#include "build.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

// a level that promises fewer tokens than this is not drafted, whatever it costs
static constexpr double LEVEL_GAIN_MIN = 0.04;

// Each bud stays in the passes of all later levels. Under 'auto' no full tree keeps the unlikely ones out.
static constexpr double BUD_PROB_MIN = 0.01;

static bool wants_guesses(const common_tree_walk & w) {
    return !w.request.tree && w.limits.n_nodes > 0;
}

static bool all_auto(const std::vector<common_tree_walk> & walks) {
    return std::all_of(walks.begin(), walks.end(), [](const auto & w) { return w.is_auto || !wants_guesses(w); });
}

common_tree_grower::common_tree_grower(common_tree_panel &         panel,
                                       const common_tree_terrain & terrain,
                                       const common_tree_costs &   costs,
                                       std::vector<double>         nominal) :
    panel(panel),
    terrain(terrain),
    costs(costs),
    nominal(std::move(nominal)),
    turns(panel.size()) {}

void common_tree_grower::begin() {
    for (turn & t : turns) {
        t.gate.restart();
    }
}

common_tree_mixture & common_tree_grower::mixture_of(const common_tree_walk & w) {
    const float temp = w.request.temp;

    return mixtures[(temp > 0.2f) + (temp > 0.7f) + (temp > 1.1f)];
}

template <typename F> int64_t common_tree_grower::timed(size_t s, int32_t n_passes, F body) {
    const int64_t t_start = ggml_time_us();
    body();
    const int64_t t_clock_us = ggml_time_us() - t_start;
    const int64_t t_us = std::max<int64_t>(1, nominal.empty() ? t_clock_us : n_passes * nominal[s] * costs.pace_us());

    turns[s].t_round_us += t_clock_us;
    turns[s].t_spent_us += t_us;
    return t_us;
}

int64_t common_tree_grower::t_sources_us() const {
    return std::accumulate(turns.begin(), turns.end(), int64_t(0),
                           [](int64_t sum, const turn & t) { return sum + t.t_round_us; });
}

double common_tree_grower::usual_cost_us(size_t without) const {
    double sum = 0.0;
    for (size_t s = 0; s < turns.size(); ++s) {
        const turn & t = turns[s];

        sum += t.ran && s != without ? t.gate.t_first.cost_us() + t.n_levels * t.gate.t_level.cost_us() : 0.0;
    }
    return sum;
}

void common_tree_grower::calibrate(common_tree_walk & w, size_t s, size_t first_row) {
    for (size_t r = first_row; r < w.lattices[s].rows.size(); ++r) {
        mixture_of(w).calibrate(s, w.lattices[s].rows[r]);
    }
}

void common_tree_grower::draft(std::vector<common_tree_walk> & walks, size_t n_seqs) {
    this->n_seqs = n_seqs;

    const int32_t size_max = costs.size_max(n_seqs, terrain.ragged ? 1 : n_seqs);

    // half of what would just pay, since another source may agree
    const double prob_least = 0.5 * costs.node_share(n_seqs);

    std::vector<common_tree_walk *> wanting;
    std::vector<common_tree_anchor> anchors;
    for (common_tree_walk & w : walks) {
        const common_tree_request & r = w.request;

        w.lattices.assign(panel.size(), {});
        if (w.is_auto) {
            w.limits.n_nodes    = std::min(w.limits.n_nodes, size_max - 1);
            w.limits.prob_least = prob_least;
        }
        if (wants_guesses(w)) {
            wanting.push_back(&w);
            anchors.push_back({ r.seq_id, r.pos, r.root, r.history, r.n_history, w.limits });
        }
    }

    for (size_t s = 0; s < panel.size(); ++s) {
        turn & t = turns[s];

        const bool was_paused = t.gate.is_paused();

        t.ran = t.can_expand = !anchors.empty() && (nominal.empty() || !panel.info(s).shares_texts) &&
                               (panel.info(s).is_free || !all_auto(walks) ||
                                t.gate.should_run(costs.estimate(n_seqs, n_seqs) / costs.pace_us()));
        t.n_levels = t.t_first_us = t.t_round_us = 0;

        // two sources that guess alike each add little, and must not both stop for that
        for (turn & other : turns) {
            if (!was_paused && t.gate.is_paused() && !other.gate.is_paused()) {
                other.gate.forget();
            }
        }

        if (!t.ran) {
            continue;
        }

        std::vector<common_tree_lattice> lattices;
        t.t_first_us = timed(s, 1, [&] { lattices = panel.propose(s, anchors); });

        for (size_t i = 0; i < wanting.size(); ++i) {
            wanting[i]->lattices[s] = std::move(lattices[i]);
            calibrate(*wanting[i], s, 0);

            if (const auto & rows = wanting[i]->lattices[s].rows; !rows.empty() && !rows[0].candidates.empty()) {
                t.best += 0.15 * (rows[0].candidates[0].prob - t.best);
            }
        }
    }
}

void common_tree_grower::build(common_tree_walk & w) {
    if (!w.request.tree) {
        w.tree = common_tree_build(w.request.root, w.lattices, mixture_of(w), w.limits, SIZE_MAX, w.request.noise);
        return;
    }

    // the caller's nodes, as far as the limits go
    const auto & nodes = w.request.tree->nodes;

    size_t n = 1;
    while (n < std::min<size_t>(nodes.size(), w.limits.n_nodes + 1) &&
           (w.limits.n_width > 1 || nodes[n].parent + 1 == (int32_t) n)) {
        n++;
    }
    w.tree.nodes.assign(nodes.begin(), nodes.begin() + n);
}

common_tree_claim common_tree_grower::claim_of(const common_tree_walk & w, const common_tree & tree) {
    common_tree_claim claim = { {}, w.is_auto, (int32_t) tree.nodes.size() > w.limits.n_nodes };
    for (const auto & node : tree.nodes) {
        claim.probs.push_back(node.prob);
    }
    return claim;
}

common_tree_choice common_tree_grower::choose(std::vector<common_tree_claim> claims, double t_draft_us) const {
    claims.resize(n_seqs, { { 0.0 }, false, false });

    return common_tree_choose_sizes(claims, costs, t_draft_us, terrain.ragged);
}

void common_tree_grower::grow(std::vector<common_tree_walk> & walks) {
    std::for_each(walks.begin(), walks.end(), [&](common_tree_walk & w) { build(w); });

    for (size_t s = 0; s < panel.size(); ++s) {
        while (turns[s].can_expand && add_level(walks, s)) {
        }
    }

    std::vector<common_tree_claim> claims;
    for (const common_tree_walk & w : walks) {
        claims.push_back(claim_of(w, w.tree));
    }

    const common_tree_choice choice = choose(std::move(claims), usual_cost_us());

    for (size_t i = 0; i < walks.size(); ++i) {
        walks[i].tree.nodes.resize(choice.sizes[i]);
    }
}

// how likely the source's next best candidate is: one row says little about that
double common_tree_grower::usual_best(const common_tree_walk & w, size_t s) const {
    const auto & rows = w.lattices[s].rows;

    double sum = 2 * turns[s].best;
    for (const auto & row : rows) {
        sum += row.candidates.empty() ? 0.0 : row.candidates[0].prob;
    }
    return sum / (rows.size() + 2);
}

bool common_tree_grower::add_level(std::vector<common_tree_walk> & walks, size_t s) {
    std::vector<common_tree_frontier> frontiers;
    std::vector<common_tree_walk *>   growing;
    std::vector<std::vector<double>>  gains(walks.size());  // the tokens that each bud promises

    for (size_t i = 0; i < walks.size(); ++i) {
        common_tree_walk & w     = walks[i];
        const auto &       nodes = w.tree.nodes;

        if (w.lattices[s].rows.empty() || turns[s].n_levels + 1 >= w.limits.n_depth) {
            continue;
        }

        // a new row can win only what another source's child has left
        std::vector<double> best_child(nodes.size());
        for (size_t n = nodes.size() - 1; n > 0; --n) {
            best_child[nodes[n].parent] = nodes[n].prob;
        }

        // Elsewhere each node of a level costs time. A chain of fixed length is drafted whole.
        const size_t n_buds   = terrain.on_gpu || !w.is_auto ? COMMON_TREE_FRONTIER_MAX : 1;
        const bool   is_whole = !w.is_auto && w.limits.n_width == 1;
        const bool   is_full  = (int32_t) nodes.size() > w.limits.n_nodes;
        const double best     = usual_best(w, s);

        common_tree_frontier frontier = { w.request.seq_id, &w.lattices[s], {} };

        double mass = 0.0;
        for (size_t n = 1; n < nodes.size() && frontier.buds.size() < n_buds; ++n) {
            if (nodes[n].rows[s] == common_tree_lattice::OPEN && nodes[n].depth < w.limits.n_depth &&
                (!w.is_auto || nodes[n].prob >= BUD_PROB_MIN) && best_child[n] < 0.95 * nodes[n].prob &&
                (!is_full || 0.9 * nodes[n].prob > nodes.back().prob)) {
                mass += nodes[n].prob;
                frontier.buds.push_back({ nodes[nodes[n].parent].rows[s], nodes[n].token });
                gains[i].push_back(best * (nodes[n].prob - best_child[n]));
            }
        }

        if (!frontier.buds.empty() && (is_whole || best * mass >= LEVEL_GAIN_MIN)) {
            frontiers.push_back(std::move(frontier));
            growing.push_back(&w);
        } else {
            gains[i].clear();
        }
    }

    if (frontiers.empty() || (all_auto(walks) && !level_pays(walks, s, gains))) {
        return false;
    }

    std::vector<size_t> n_rows;
    for (const common_tree_frontier & f : frontiers) {
        n_rows.push_back(f.lattice->rows.size());
    }

    turns[s].gate.t_level.learn(timed(s, 1, [&] { turns[s].can_expand = panel.expand(s, frontiers); }));
    turns[s].n_levels++;

    for (size_t i = 0; i < growing.size(); ++i) {
        calibrate(*growing[i], s, n_rows[i]);
        build(*growing[i]);
    }
    return true;
}

// Looks a few levels ahead, since the next size of a pass may take several to fill.
bool common_tree_grower::level_pays(const std::vector<common_tree_walk> &    walks,
                                    size_t                                   s,
                                    const std::vector<std::vector<double>> & gains) {
    std::vector<common_tree_claim> claims;
    for (const common_tree_walk & w : walks) {
        claims.push_back(claim_of(w, w.tree));
    }

    double t_draft_us = usual_cost_us();

    const common_tree_choice now = choose(claims, t_draft_us);

    const double rate = now.n_tokens / (t_draft_us + now.t_pass_us);

    for (int32_t n_ahead = 0; n_ahead < 3; ++n_ahead) {
        for (size_t i = 0; i < walks.size(); ++i) {
            auto & probs = claims[i].probs;

            for (const double gain : gains[i]) {
                const double prob = gain * std::pow(usual_best(walks[i], s), n_ahead);

                probs.insert(std::find_if(probs.rbegin(), probs.rend(), [&](double p) { return p >= prob; }).base(),
                             prob);
            }
            probs.resize(std::min<size_t>(probs.size(), walks[i].limits.n_nodes + 1));
        }

        t_draft_us += turns[s].gate.t_level.cost_us();

        if (const common_tree_choice then = choose(claims, t_draft_us);
            then.n_tokens / (t_draft_us + then.t_pass_us) > rate) {
            return true;
        }
    }
    return false;
}

void common_tree_grower::observe(const std::vector<common_tree_run> &  runs,
                                 const std::vector<common_tree_walk> & walks) {
    for (size_t s = 0; s < panel.size(); ++s) {
        const bool is_paused = all_auto(walks) && !turns[s].gate.needs_tokens();

        turns[s].t_first_us += timed(
            s, 0, [&] { panel.observe(s, runs, is_paused ? common_tree_phase::PAUSE : common_tree_phase::ROUND); });
    }
}

void common_tree_grower::judge(const std::vector<common_tree_walk> & walks,
                               size_t                                s,
                               double                                n_tokens,
                               double                                t_pass_us) {
    std::vector<common_tree_claim> claims;
    for (const common_tree_walk & w : walks) {
        claims.push_back(claim_of(w, w.request.tree ? w.tree :
                                                      common_tree_build(w.request.root, w.lattices, mixture_of(w),
                                                                        w.limits, s, w.request.noise)));
    }

    const double             t_others_us = usual_cost_us(s);
    const common_tree_choice without     = choose(std::move(claims), t_others_us);

    turn & t = turns[s];

    t.gate.learn({ n_tokens / walks.size(), (t_others_us + t_pass_us) / costs.pace_us(),
                   without.n_tokens / walks.size(), (t_others_us + without.t_pass_us) / costs.estimate(n_seqs, n_seqs),
                   (double) t.n_levels },
                 std::exchange(t.t_spent_us, 0), costs.pace_us());
}

void common_tree_grower::learn(const std::vector<common_tree_walk> & walks, int32_t n_nodes) {
    double n_tokens = 0.0;
    for (const common_tree_walk & w : walks) {
        for (const auto & node : w.tree.nodes) {
            n_tokens += node.prob;
        }
    }

    // The first passes build graphs. Judged by them, a useful source would be stopped as soon as it starts.
    const double t_usual_us = costs.estimate(n_seqs, n_nodes);

    for (size_t s = 0; s < panel.size(); ++s) {
        if (!turns[s].ran) {
            turns[s].gate.notice(n_tokens / walks.size());
            continue;
        }

        turns[s].gate.t_first.learn(turns[s].t_first_us);
        if (!panel.info(s).is_free && all_auto(walks)) {
            judge(walks, s, n_tokens, t_usual_us);
        }
    }

    for (const common_tree_walk & w : walks) {
        if (!wants_guesses(w)) {
            continue;
        }

        // every sampled token judges the rows for its position, whether or not the tree held their nodes
        for (size_t d = 0; d < std::min(w.sampled.size(), w.path.size()); ++d) {
            const common_tree_cursors & rows = w.tree.nodes[w.path[d]].rows;

            common_tree_lattice::row scratch;
            if (const auto * row = w.request.noise ? mixture_of(w).mix(w.lattices, rows, scratch) : nullptr) {
                mixture_of(w).foresight.learn(*row, *w.request.noise, w.tree.nodes[w.path[d]], w.sampled[d]);
            }
            mixture_of(w).learn(w.lattices, rows, w.sampled[d]);
        }
        for (size_t s = 0; s < panel.size(); ++s) {
            if (turns[s].ran) {
                panel.learn(s, w.request.seq_id, w.sampled);
            }
        }
    }
}
