#pragma once

#include "ggml-cpp.h"
#include "../llama-graph.h"

#include <list>
#include <vector>

// Graphs of recurring shapes, see llama_batch_ext_keep_graph().
//
// A scheduler holds one allocated graph, so each shape gets a scheduler of its own. Changing between shapes then
// rebuilds nothing, and a backend that captures graphs finds each one where it left it. Only one graph runs at a time,
// so all use the compute buffers of the context's scheduler, and cost a device next to no memory.
class llama_graph_cache {
  public:
    struct entry {
        std::vector<uint32_t>  shape;
        ggml_backend_sched_ptr sched;  // null until the context fills a new entry
        llm_graph_result_ptr   res;
        llm_graph_result *     active = nullptr;
    };

    // Trades an entry's graph and scheduler with the context's, for as long as it lives.
    class lease {
      public:
        lease(llama_graph_cache &      cache,
              entry *                  e,
              ggml_backend_sched_ptr & sched,
              llm_graph_result_ptr &   res,
              llm_graph_result *&      active);
        ~lease();

        lease(const lease &)             = delete;
        lease & operator=(const lease &) = delete;

      private:
        void trade();

        llama_graph_cache &      cache;
        entry *                  e;  // null leaves the context as it is
        ggml_backend_sched_ptr & sched;
        llm_graph_result_ptr &   res;
        llm_graph_result *&      active;
    };

    // evicts the entries that were unused the longest, to stay within the limits
    entry & get(const llama_ubatch & ubatch, uint32_t n_outputs, bool kv_unified);

    // takes back a new entry of get()
    void drop_latest() { entries.pop_front(); }

    void clear();

    // of the compute buffers that are their own on one backend, and for the CPU also of the graphs and their schedulers
    size_t size(ggml_backend_t backend) const;

  private:
    static constexpr size_t MAX_ENTRIES = 48;
    static constexpr size_t MAX_BYTES   = 256u << 20;  // of buffers that could not be shared

    std::list<entry> entries;  // the latest first
};
