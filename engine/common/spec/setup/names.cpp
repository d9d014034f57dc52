#include "names.h"

#include "choose.h"
#include "download.h"
#include "header.h"
#include "log.h"
#include "subproc.h"

#include <algorithm>
#include <filesystem>
#include <stdexcept>
#include <utility>

// The hub's client logs its failures and gives an empty list for each of them, so this asks again.
static std::string why_no_file(const common_params_model & model, const common_params & params) {
    if (params.offline) {
        return "not found in the cache, and --offline is set";
    }

    const std::string endpoint = common_get_model_endpoint();
    const std::string repo     = common_download_split_repo_tag(model.hf_repo).first;

    common_remote_params request;
    request.timeout = 20;
    if (string_starts_with(params.hf_token, "hf_")) {
        request.headers.emplace_back("Authorization", "Bearer " + params.hf_token);
    }

    long status;
    try {
        status = common_remote_get_content(endpoint + "api/models/" + repo + "/refs", request).first;
    } catch (const std::exception & e) {
        return "it is not in the cache, and " + endpoint + " cannot be reached: " + e.what();
    }

    if (status == 200) {
        return model.hf_file.empty() ? "a GGUF file of that quantisation was not found in the repository" :
                                       "the file '" + model.hf_file + "' was not found in the repository";
    }
    // to a stranger the hub does not tell a missing repository from a private one
    if (status == 404 || status == 401) {
        return "not found at " + endpoint + "; if it is private, pass --hf-token";
    }
    return string_format("%s answered with status %ld", endpoint.c_str(), status);
}

static void require_file(const common_params_model & model, const common_params & params) {
    if (!model.hf_repo.empty() && model.path.empty()) {
        throw std::invalid_argument("'" + model.hf_repo + "': " + why_no_file(model, params));
    }
}

static bool names_checkpoint(const common_params_model & draft) {
    namespace fs = std::filesystem;

    if (draft.path.empty() || !draft.hf_repo.empty() || !draft.url.empty()) {
        return false;
    }

    const fs::path path = fs::u8path(draft.path);

    std::error_code ignored;
    if (!fs::exists(path, ignored)) {
        return path.is_relative() && path.has_parent_path() && path.extension() != ".gguf";
    }
    return fs::is_directory(path, ignored) || path.extension() == ".safetensors" || path.extension() == ".json";
}

// The converter ends with the file's path or with its error, but Python may still warn as it exits.
static std::string convert(const std::string & checkpoint, const common_params & params) {
    std::vector<std::string> command = { "llama-dflash", "convert", "--target=" + params.model.path };
    if (params.offline) {
        command.push_back("--offline");
    }
    command.insert(command.end(), { "--", checkpoint });

    LOG_INF("preparing the draft '%s'; the first time, this downloads and converts it\n", checkpoint.c_str());

    common_subproc converter;
    if (!converter.create(command, subprocess_option_no_window | subprocess_option_combined_stdout_stderr |
                                       subprocess_option_inherit_environment | subprocess_option_search_user_path)) {
        throw std::invalid_argument("the draft '" + checkpoint +
                                    "' is not a GGUF file, and its converter, llama-dflash, is not on the PATH");
    }

    std::string path;
    std::string error;
    std::string line;
    for (int c; (c = fgetc(converter.stdout_file())) != EOF;) {
        std::error_code ignored;

        if (c != '\n' && c != '\r') {
            line += (char) c;
        } else if (string_starts_with(line, "llama-dflash convert: ")) {
            error = std::exchange(line, "");
        } else if (string_ends_with(line, ".gguf") && std::filesystem::exists(std::filesystem::u8path(line), ignored)) {
            path = std::exchange(line, "");
        } else if (!line.empty()) {
            LOG_INF("%s\n", std::exchange(line, "").c_str());
        }
    }
    if (converter.join() != 0 || path.empty()) {
        throw std::invalid_argument(error.empty() ? "the conversion of the draft '" + checkpoint + "' was cut off" :
                                                    error);
    }
    return path;
}

std::string common_models_fetch_head(const common_params & params) {
    if (params.model.hf_repo.empty() || !common_tree_header(params.model.path).lacks_mtp()) {
        return {};
    }

    common_models_handler handler;
    common_params         found;

    handler.opts.bearer_token = params.hf_token;
    handler.opts.offline      = params.offline;
    handler.opts.download_mtp = true;

    try {
        handler.plan.mtp = common_download_get_hf_plan(params.model, handler.opts).mtp;
        common_models_handler_apply(handler, found);
    } catch (const std::exception & err) {
        LOG_WRN("the MTP head of '%s' cannot be fetched, going on without it: %s\n", params.model.hf_repo.c_str(),
                err.what());
    }
    return found.speculative.draft.mparams.path;
}

void common_models_resolve(common_models_handler &    handler,
                           common_params &            params,
                           common_download_callback * callback) {
    common_params_model & draft = params.speculative.draft.mparams;

    // a conversion needs the target's tokenizer, which may be a download too
    const bool        converts   = names_checkpoint(draft) && !common_spec_is_off(params.speculative);
    const std::string checkpoint = converts ? std::exchange(draft.path, "") : "";

    common_models_handler_apply(handler, params, callback);

    require_file(params.model, params);
    require_file(draft, params);

    if (converts && !params.model.path.empty()) {
        draft.path = convert(checkpoint, params);
    }
}
