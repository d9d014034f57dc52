// The automatic budget, on made-up times: what passes cost, which sources pay, and the size of a pass.

#include "spec/grow/gate.h"
#include "spec/grow/sizes.h"
#include "testing.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

static void test_auto(testing & t) {
    const auto measure = [](common_tree_costs & costs, int32_t n_nodes, double t_us, int n_passes = 3) {
        for (int i = 0; i < n_passes; ++i) {
            costs.learn(1, n_nodes, t_us);
        }
    };
    const auto is_near = [](double a, double b) {
        return std::abs(a / b - 1.0) < 1e-6;
    };

    t.test("costs ignore the slow first passes", [&](testing & t) {
        common_tree_costs costs(true);

        for (const double t_us : { 900.0, 500.0, 100.0 }) {
            costs.learn(1, 24, t_us);
        }
        t.assert_true(is_near(100.0, costs.estimate(1, 24)));
        t.assert_equal(32, costs.size_max(1, 1));
        t.assert_true("plain passes are wanted", costs.lacks_plain(1));

        measure(costs, 1, 50.0);
        t.assert_true(!costs.lacks_plain(1) && is_near(50.0, costs.plain_us(1)));
    });

    t.test("other sizes follow from a line, and all from the pace", [&](testing & t) {
        common_tree_costs costs(false);

        measure(costs, 1, 100.0);
        measure(costs, 4, 190.0);
        t.assert_true("between", is_near(130.0, costs.estimate(1, 2)));
        t.assert_true("beyond, with hope", 190.0 < costs.estimate(1, 6) && costs.estimate(1, 6) < 250.0);

        measure(costs, 4, 380.0, 10);
        t.assert_true("a machine that has become slow", is_near(200.0, costs.plain_us(1)));
    });

    t.test("hope fades as sizes become known", [&](testing & t) {
        common_tree_costs costs(false);

        for (const int32_t n : { 1, 2, 3, 4, 6, 8, 12, 16 }) {
            measure(costs, n, 60.0 + 40.0 * n);
        }
        t.assert_true("nine tenths of the line's rise", is_near(700.0 + 0.9 * 320.0, costs.estimate(1, 24)));
        t.assert_true("a node's share", 0.36 < costs.node_share(1) && costs.node_share(1) < 0.4);
    });

    t.test("a size that looks dear is tried again, ever more rarely", [&](testing & t) {
        common_tree_costs costs(true);

        int n_tries = 0;
        for (int i = 0; i < 2000; ++i) {
            const bool tries = i > 3 && costs.estimate(1, 8) < 150.0;

            costs.learn(1, tries ? 8 : 1, tries ? 300.0 : 100.0);
            n_tries += tries;
        }
        t.assert_equal(4 * 3, n_tries);
    });

    t.test("a size that looks dearer than a larger one is soon tried again", [&](testing & t) {
        common_tree_costs costs(false);

        measure(costs, 1, 160.0);
        measure(costs, 2, 140.0, 10);
        t.assert_true(!costs.is_known(1, 1) && costs.estimate(1, 1) < 100.0);

        measure(costs, 1, 90.0);
        measure(costs, 2, 140.0, 40);
        t.assert_true("a cheaper one stays known", costs.is_known(1, 1));
    });

    // of 1,000 rounds, those in which a source runs that costs half a pass
    const auto count_turns = [](common_tree_gate & gate, double n_tokens, double n_tokens_without, double swing = 1.0) {
        int n = 0;
        for (int i = 0; i < 1000; ++i) {
            const double pace_us = i / 50 % 2 ? 100.0 * swing : 100.0;

            if (gate.should_run(1.0)) {
                gate.t_first.learn(0.5 * pace_us);
                gate.learn({ n_tokens, 1.1, n_tokens_without, 1.0, 0.0 }, 0.5 * pace_us, pace_us);
                n++;
            } else {
                gate.notice(n_tokens_without);
            }
        }
        return n;
    };

    t.test("the gate stops a useless source and takes it back", [&](testing & t) {
        common_tree_gate gate;

        t.assert_true("a useless source is probed rarely", count_turns(gate, 1.0, 1.0) < 30);
        t.assert_true("a useful one runs", count_turns(gate, 4.0, 1.0) > 940);
    });

    t.test("a cheap source outlasts a run of bad luck, and then pauses", [](testing & t) {
        const auto count_misses = [](double t_own_us) {
            common_tree_gate gate;

            int n = 0;
            for (; gate.should_run(1.0); ++n) {
                gate.t_first.learn(t_own_us);
                gate.learn({ 1.0, 1.0, 1.0, 1.0, 0.0 }, t_own_us, 100.0);
            }
            return n;
        };

        // the timer knows the cost from the third round on
        t.assert_equal("an eighth of a pass", 2 + 16, count_misses(12.5));
        t.assert_equal("four passes", 2 + 1, count_misses(400.0));
    });

    t.test("a second try of the plain pass does not stop a useful source", [](testing & t) {
        common_tree_costs costs(true);
        common_tree_gate  gate;

        int n_paused = 0;
        for (int i = 0; i < 400; ++i) {
            if (i >= 3 && gate.should_run(costs.estimate(1, 1) / costs.pace_us())) {
                costs.learn(1, 8, 105.0);
                gate.t_first.learn(50.0);
                gate.learn({ 3.0, 105.0 / costs.pace_us(), 1.0, 1.0, 0.0 }, 50.0, costs.pace_us());
            } else {
                costs.learn(1, 1, 100.0);
                n_paused += i >= 3;
            }
        }
        t.assert_equal(0, n_paused);
    });

    t.test("a slow spell does not wake a useless source", [&](testing & t) {
        common_tree_gate gate;

        const int n = count_turns(gate, 1.0, 1.0, 3.0);
        t.assert_true(std::to_string(n) + " turns", n < 35);
    });

    t.test("short requests do not multiply dear probes", [](testing & t) {
        const auto count_probes = [](double t_probe_us) {
            common_tree_gate gate;

            int n = 0;
            for (int i = 0; i < 6000; ++i) {
                if (i % 50 == 0) {
                    gate.restart();
                }
                if (gate.should_run(1.0)) {
                    gate.t_first.learn(50.0);
                    gate.learn({ 1.0, 1.0, 1.0, 1.0, 0.0 }, t_probe_us, 100.0);
                    n++;
                } else {
                    gate.notice(1.0);
                }
            }
            return n;
        };

        t.assert_true("a cheap one comes with each request", count_probes(100.0) >= 120);
        t.assert_true("one of ten passes does not", count_probes(1000.0) < 30);
    });

    t.test("the gate gives no credit for the tokens of others", [&](testing & t) {
        common_tree_gate gate;

        t.assert_true("beside a copy", count_turns(gate, 30.5, 30.0) < 30);
        t.assert_true("the end of the copy wakes it", count_turns(gate, 4.0, 1.0) > 975);
    });
}

// a chain in which each node is `rate` times as likely as its parent
static std::vector<double> fading_chain(int32_t n_nodes, double rate) {
    std::vector<double> probs;
    for (int32_t i = 0; i < n_nodes; ++i) {
        probs.push_back(std::pow(rate, i));
    }
    return probs;
}

// every listed size measured, at 100 us a pass and t_node_us a node
static common_tree_costs linear_costs(int32_t n_seqs, int32_t n_unit, double t_node_us) {
    common_tree_costs costs(true);
    for (const int32_t size : costs.sizes()) {
        for (int i = 0; i < 3; ++i) {
            costs.learn(n_seqs, size * n_unit, 100.0 + t_node_us * size * n_unit);
        }
    }
    return costs;
}

static void test_sizes(testing & t) {
    using sizes = std::vector<size_t>;

    t.test("the listed size with the best rate wins", [](testing & t) {
        std::mt19937 rng(3);

        for (int trial = 0; trial < 200; ++trial) {
            const double t_draft_us = trial % 2 * 80.0;
            const double t_node_us  = std::uniform_real_distribution(0.1, 30.0)(rng);
            const auto   tree       = fading_chain(1 + rng() % 64, std::uniform_real_distribution(0.05, 0.99)(rng));

            size_t best      = 0;
            double best_rate = 0.0;
            double n_tokens  = 0.0;
            for (size_t n = 1; n <= tree.size(); ++n) {
                n_tokens += tree[n - 1];

                const auto & listed = common_tree_costs(true).sizes();
                const double rate   = n_tokens / (t_draft_us + 100.0 + t_node_us * n);
                if (std::count(listed.begin(), listed.end(), n) && rate > best_rate) {
                    best      = n;
                    best_rate = rate;
                }
            }
            t.assert_equal(best, common_tree_choose_sizes({ { tree, true, false } }, linear_costs(1, 1, t_node_us),
                                                          t_draft_us, true)
                                     .sizes[0]);
        }
    });

    t.test("only a budget makes a size that is not listed", [](testing & t) {
        const auto tree  = fading_chain(14, 0.99);
        const auto costs = linear_costs(1, 1, 0.1);

        t.assert_true(common_tree_choose_sizes({ { tree, true, false } }, costs, 0.0, true).sizes == sizes{ 8 });
        t.assert_true(common_tree_choose_sizes({ { tree, true, true } }, costs, 0.0, true).sizes == sizes{ 14 });
        t.assert_true(common_tree_choose_sizes({ { tree, false, false } }, costs, 0.0, true).sizes == sizes{ 14 });
    });

    t.test("sequences share the nodes by their value", [](testing & t) {
        const auto good = fading_chain(64, 0.9);
        const auto poor = fading_chain(64, 0.3);

        const std::vector<common_tree_claim> claims = { { good, true, true }, { poor, true, true } };

        t.assert_true("nothing measured",
                      common_tree_choose_sizes(claims, common_tree_costs(true), 0.0, true).sizes == sizes{ 22, 2 });
        t.assert_true("padded",
                      common_tree_choose_sizes(claims, common_tree_costs(true), 0.0, false).sizes == sizes{ 16, 16 });
        t.assert_true("cheap nodes",
                      common_tree_choose_sizes(claims, linear_costs(2, 1, 0.5), 0.0, true).sizes == sizes{ 29, 3 });
        t.assert_true("dear nodes",
                      common_tree_choose_sizes(claims, linear_costs(2, 2, 1000.0), 0.0, false).sizes == sizes{ 1, 1 });
    });

    // the size of each of 600 rounds, on a machine that is `slower` times slower from round `begin` to round `end`
    const auto run = [](const std::vector<double> & tree, double slower, int begin, int end) {
        common_tree_costs costs(false);

        sizes chosen;
        for (int i = 0; i < 600; ++i) {
            const size_t n = common_tree_choose_sizes({ { tree, true, true } }, costs, 0.0, true).sizes[0];

            costs.learn(1, n, (100.0 + 15.0 * n) * (begin <= i && i < end ? slower : 1.0));
            chosen.push_back(n);
        }
        return chosen;
    };

    t.test("a steady machine keeps its size", [&](testing & t) {
        for (const auto & [rate, best] : { std::pair(0.05, 1), { 0.3, 2 }, { 0.68, 4 }, { 0.87, 8 } }) {
            const sizes chosen = run(fading_chain(64, rate), 1.0, 0, 0);

            t.assert_true(std::count(chosen.begin() + 60, chosen.end(), best) > 520);
        }
    });

    t.test("a slow spell leaves no wrong size behind", [&](testing & t) {
        std::mt19937 rng(4);

        double worst = 0.0;
        for (int trial = 0; trial < 400; ++trial) {
            const auto tree  = fading_chain(64, std::array{ 0.05, 0.3, 0.68, 0.87 }[trial % 4]);
            const int  begin = rng() % 60;
            const int  end   = begin + 1 + rng() % 60;

            const auto speed_after = [&](const sizes & chosen) {
                double n_tokens = 0.0;
                double time     = 0.0;
                for (size_t i = end; i < chosen.size(); ++i) {
                    n_tokens += std::accumulate(tree.begin(), tree.begin() + chosen[i], 0.0);
                    time += 100.0 + 15.0 * chosen[i];
                }
                return n_tokens / time;
            };
            const double slower = std::uniform_real_distribution(1.1, 4.0)(rng);

            worst = std::max(worst, 1.0 - speed_after(run(tree, slower, begin, end)) / speed_after(run(tree, 1, 0, 0)));
        }
        t.assert_true(std::to_string(worst) + " of the speed is lost", worst < 0.06);
    });
}

int main() {
    testing t;

    t.test("auto", test_auto);
    t.test("sizes", test_sizes);

    return t.summary();
}
