#pragma once

// What a pass of the target costs, with its commit, by the number of sequences and of nodes. Roots count as nodes here.
//
// A cost is the machine's pace times a factor for the size. The pace follows every pass, so a busy machine or a longer
// context moves all sizes alike. A size that is not known gets its factor from a line through those that are.

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

class common_tree_costs {
  public:
    // is_wide: a node adds little to a pass
    explicit common_tree_costs(bool is_wide) : is_wide(is_wide) {}

    // Costs that no clock has measured, for trees that have to come out the same every time.
    static common_tree_costs nominal(bool is_wide);

    // Sizes come from a short list, so that graphs are reused and each size is measured often.
    const std::vector<int32_t> & sizes() const;

    void learn(int32_t n_seqs, int32_t n_nodes, double t_us);

    // about the time of a plain pass
    double pace_us() const { return paces.median(); }

    // Hopeful for a size that is not known, so that it is tried if it could win.
    double estimate(int32_t n_seqs, int32_t n_nodes) const;

    // the best guess at a pass with no drafted node
    double plain_us(int32_t n_seqs) const;

    // what a node adds to that, as a share of it, in the size where nodes are cheapest
    double node_share(int32_t n_seqs) const;

    bool is_known(int32_t n_seqs, int32_t n_nodes) const;

    // whether another size is known, and plain passes have never been
    bool lacks_plain(int32_t n_seqs) const;

    // The largest size that is worth a try: the next after those measured. Sizes count in n_unit nodes.
    int32_t size_max(int32_t n_seqs, int32_t n_unit) const;

  private:
    // The first passes of a shape build and capture its graph: the least of these counts.
    static constexpr int32_t N_FIRST = 3;

    // any pass can be disturbed
    class latest {
      public:
        explicit latest(double value) { values.fill(value); }

        void   add(double value) { values[n++ % values.size()] = value; }
        double median() const;

      private:
        std::array<double, 5> values;

        size_t n = 0;
    };

    // A size that was measured on a cold or busy machine looks dear, and so would never run again. One that goes unused
    // therefore stops being known, after ever longer times.
    struct entry {
        latest  factor{ 0.0 };
        double  least    = 0.0;  // of the first passes
        int32_t n_passes = 0;
        int64_t round    = 0;
        int64_t lifetime = 64;

        bool is_known() const { return n_passes >= N_FIRST; }
        bool has_factor() const { return factor.median() > 0.0; }
    };

    double prior(int32_t n_nodes) const { return 1.0 + (is_wide ? 0.012 : 0.3) * (n_nodes - 1); }

    const entry * find(int32_t n_seqs, int32_t n_nodes) const;

    // From the other sizes. With hope, larger ones cost less than their line says, and smaller ones too.
    double guess(int32_t n_seqs, int32_t n_nodes, bool is_hopeful) const;

    bool is_wide;
    bool is_nominal = false;
    bool has_pace   = false;

    latest paces{ 1e4 };

    std::map<int32_t, std::map<int32_t, entry>> entries;

    int64_t round = 0;
};
