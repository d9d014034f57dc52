#include "server-prediction.h"

#include <stdexcept>

static constexpr const char * ACCEPTED = "accepted_prediction_tokens";
static constexpr const char * REJECTED = "rejected_prediction_tokens";

// about 262,144 tokens, which no reply exceeds
static constexpr size_t N_BYTES_MAX = 1 << 20;

static json member(const json & object, const char * key) {
    return object.is_object() && object.contains(key) ? object.at(key) : json();
}

llama_tokens server_prediction_tokens(const llama_vocab * vocab, const json & prediction) {
    const auto require = [](bool ok) {
        if (!ok) {
            throw std::invalid_argument(
                R"(expected {"type": "content", "content": ...} with a string or a list of text parts)");
        }
    };

    const json content = member(prediction, "content");

    require(member(prediction, "type") == "content" && (content.is_string() || content.is_array()));

    std::string text;
    if (content.is_string()) {
        text = content.get<std::string>();
    } else {
        for (const json & part : content) {
            require(member(part, "text").is_string());
            text += part.at("text").get<std::string>();
        }
    }
    if (text.size() > N_BYTES_MAX) {
        throw std::invalid_argument(string_format("it has %zu bytes, and the limit is %zu", text.size(), N_BYTES_MAX));
    }
    return common_tokenize(vocab, text, /*add_special =*/false, /*parse_special =*/true);
}

json server_prediction_counts(const server_slot_stats & stats) {
    return {
        { ACCEPTED, stats.n_draft_accepted },
        { REJECTED, stats.n_draft_tokens - stats.n_draft_accepted },
    };
}

json server_prediction_counts_sum(const json & replies) {
    json result = json::object();
    for (const char * key : { ACCEPTED, REJECTED }) {
        int64_t sum = 0;
        for (const json & reply : replies) {
            sum += reply.at("usage").at("completion_tokens_details").at(key).get<int64_t>();
        }
        result[key] = sum;
    }
    return result;
}
