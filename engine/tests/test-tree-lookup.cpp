// The lookup source, its index and the forms of a passage.

#include "spec/grow/build.h"
#include "spec/sources/lookup/forms.h"
#include "spec/sources/lookup/index.h"
#include "spec/sources/lookup/source.h"
#include "testing.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

using path = std::vector<llama_token>;

static void test_lookup(testing & t) {
    const auto make = [] {
        return common_tree_lookup(nullptr, /*doubts =*/true);
    };
    const auto propose = [](common_tree_source & source, const path & history, llama_token root, int32_t n) {
        return source.propose({ { 0, 0, root, history.data(), (int32_t) history.size(), { n } } })[0];
    };
    const auto follows = [&](const path & history, llama_token root, int32_t n) {
        return propose(*make(), history, root, n).best_chain();
    };

    t.test("puts the longest repeat first", [&](testing & t) {
        t.assert_true(follows({ 1, 2, 3, 4, 5, 6, 9, 2, 3, 4, 8, 1, 2, 3 }, 4, 2) == path{ 5, 6 });
        t.assert_equal("with no repeat, the commonest token", 3, follows({ 3, 2, 5, 3 }, 4, 2).at(0));
        t.assert_true("a pattern goes on", follows({ 1, 2, 1, 2 }, 1, 5) == path{ 2, 1, 2, 1, 2 });

        const path past_image = follows({ 1, 2, 3, LLAMA_TOKEN_NULL, 1 }, 2, 5);
        t.assert_true("an image is no guess",
                      past_image.at(0) == 3 && !std::count(past_image.begin(), past_image.end(), LLAMA_TOKEN_NULL));
        t.assert_equal("the follower that came most often", 5,
                       follows({ 1, 5, 2, 1, 5, 3, 1, 5, 4, 1, 6, 7 }, 1, 1).at(0));
    });

    t.test("offers each continuation, and they share their start", [&](testing & t) {
        const path history = { 1, 2, 3, 4, 5, 0, 1, 2, 3, 4, 6, 9, 1, 2, 3, 7, 8, 1, 2 };

        const common_tree tree = common_tree_build(3, { propose(*make(), history, 3, 15) }, {}, { 15 });

        t.assert_true(tree.child(tree.child(0, 4), 5) > 0 && tree.child(tree.child(0, 4), 6) > 0);
        t.assert_true(tree.child(tree.child(0, 7), 8) > 0);
    });

    t.test("follows no path that is too unlikely to pay", [&](testing & t) {
        const path history = { 1, 2, 3, 4, 5, 0, 1, 2, 3, 4, 6, 9, 1, 2, 3, 7, 8, 1, 2 };

        common_tree_limits limits = { 15 };

        limits.prob_least = 0.3;

        const auto few = make()->propose({ { 0, 0, 3, history.data(), (int32_t) history.size(), limits } })[0];

        t.assert_true(few.rows.size() < propose(*make(), history, 3, 15).rows.size());
        t.assert_true(few.rows[0].find(4)->next > 0 && few.rows[0].find(7)->next == common_tree_lattice::NONE);
    });

    t.test("after an edit it goes on where it was", [&](testing & t) {
        // 7 is followed by 50 in the copied text, and by 60 twice since
        path history(40);
        std::iota(history.begin(), history.end(), 100);
        history.insert(history.end(), { 7, 50, 51, 1, 7, 60, 2, 7, 60, 3 });
        history.insert(history.end(), history.begin(), history.begin() + 30);

        const auto source = make();

        propose(*source, history, 130, 1);
        history.insert(history.end(), { 130, 8, 9 });
        t.assert_true(propose(*source, history, 139, 2).best_chain() == path{ 7, 50 });
        t.assert_true("a new request does not", follows({ 7, 50, 1, 7, 60, 2, 7, 60, 3 }, 7, 1) == path{ 60 });
    });

    t.test("learns its hit rate", [&](testing & t) {
        const path history = { 1, 2, 3, 4, 5, 1, 2 };
        const auto source  = make();

        for (int i = 0; i < 400; ++i) {
            propose(*source, history, 3, 1);
            source->learn(0, { i % 5 == 2 ? 9 : 4 });
        }
        const auto prob = [&](common_tree_source & of) {
            return propose(of, history, 3, 1).rows[0].candidates[0].prob;
        };
        t.assert_true(std::abs(prob(*source) - 0.8f) < 0.05f);

        source->begin(0);
        t.assert_true("the next request keeps a part", prob(*make()) + 0.1f < prob(*source) && prob(*source) < 0.7f);

        source->unlearn();
        t.assert_equal("one that repeats keeps none", prob(*make()), prob(*source));
    });

    t.test("an index that was cut back is as one that never grew", [](testing & t) {
        std::mt19937        rng(6);
        common_lookup_index worn;

        for (int trial = 0; trial < 40; ++trial) {
            worn.truncate(rng() % (worn.tokens().size() + 1));
            for (int i = rng() % 200; i > 0; --i) {
                worn.push(rng() % 3);
            }

            common_lookup_index fresh;
            common_lookup_tail  tail;
            for (const llama_token token : worn.tokens()) {
                fresh.push(token);
                tail.push(token);
            }

            const auto places = [&](const common_lookup_index & index) {
                std::vector<common_lookup_index::match> matches;
                index.find(tail, false, matches);

                path next;
                for (const auto & m : matches) {
                    next.push_back(m.next);
                }
                return next;
            };
            t.assert_true(places(worn) == places(fresh) && (worn.tokens().size() < 30 || !places(worn).empty()));
        }
    });

    t.test("passages have plain forms", [](testing & t) {
        const auto forms = [](const char * text) {
            std::string all;
            for (const common_lookup_form & form : common_lookup_plain_forms(text)) {
                all += form.text + "|";
            }
            return all;
        };
        const std::string plain = "if a:\n\n  b\n|";

        t.assert_equal(plain, forms("x\n     9\tif a:\n    10\t\n    11\t  b\ny"));
        t.assert_equal(plain, forms("1\xE2\x86\x92if a:\n2\xE2\x86\x92\n3\xE2\x86\x92  b\n"));
        t.assert_equal(plain, forms("001| if a:\n002|\n003|   b\n"));
        t.assert_equal(plain, forms("a.py:1:if a:\na.py:2:\na.py:3:  b\n"));
        t.assert_equal(std::string("a\nb\n|a\nc\n|"), forms("@@ -1 +1 @@\n a\n-b\n+c\nend\n"));
        t.assert_equal(std::string("\"a\"\n\tb\n|"), forms("\\\"a\\\"\\n\\tb\\n"));
        t.assert_equal(std::string(), forms("12: a line alone\nprose\n- a list\n- of two\n"));
    });

    t.test("a copy shows its form", [](testing & t) {
        const std::string source = "x\n  if a:\n    b\n\n  c\n";

        t.assert_equal(std::string("\n    if a:\n      b\n\n    c\n"),
                       common_lookup_copied_form(source, 8, "y\n    if a"));
        t.assert_equal(std::string("\nif a:\n  b\n\nc\n"), common_lookup_copied_form(source, 8, "y\nif a"));
        t.assert_equal(std::string("x\\n  if a:\\n    b\\n\\n  c\\n"),
                       common_lookup_copied_form(source, 8, "\"x\\n  if a"));
        t.assert_equal(std::string(), common_lookup_copied_form(source, 8, "y\n  if a"));
    });

    t.test("any bytes have forms", [](testing & t) {
        std::mt19937 rng(7);

        for (int trial = 0; trial < 3000; ++trial) {
            std::string text(rng() % 24, ' ');
            for (char & c : text) {
                c = "@@\n\n\\n12:\t |+-"[rng() % 14];
            }
            for (const common_lookup_form & form : common_lookup_plain_forms(text)) {
                t.assert_true(form.end <= text.size() && form.text.size() <= text.size());
            }
            common_lookup_copied_form(text, rng() % (text.size() + 1), text.substr(rng() % (text.size() + 1)));
        }
    });
}

int main() {
    testing t;

    t.test("lookup", test_lookup);

    return t.summary();
}
