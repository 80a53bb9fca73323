#pragma once

#include <unordered_map>

#include "policy/policy.h"
#include "runtime/copies.h"
#include "runtime/thread_pool.h"

namespace agspec {

using Column = std::span<const uint32_t>;

// The fields of StepRequest and StepResponse in engine.proto, which defines them.
struct StepInput {
  Column request_ids, offsets, token_counts, verified_lens, max_draft_lens, finished;
  Tokens tokens;
  uint32_t draft_budget = 0;
  Timing timing;
  uint32_t late_steps = 0;
  Column proposal_lens = {};
  Tokens proposals = {};
  uint32_t drafter_accepted_tokens = 0;
  Gain gain = {};
};

struct Drafts {
  std::vector<uint32_t> draft_lens, match_lens, corpora, forms, tokens, lost_request_ids;
  std::vector<float> chances;
};

// The fields of EngineSetup in engine.proto that bear on a draft's length.
struct Setup {
  std::vector<uint32_t> graph_sizes = {};
  std::vector<uint32_t> uniform_lens = {};
  std::vector<Timing> timings = {};
};

// What a session's requests have written, and how much of it was our drafts.
struct Usage : std::enable_shared_from_this<Usage> {
  std::atomic<uint64_t> output_tokens = 0, accepted_tokens = 0;
};

// Drafts for a context that belongs to no request. It indexes nothing, and learns nothing.
Draft draft_once(Policy& policy, LiveIndex& index, Tokens context, const std::string& role, Members member = 1);

// One engine's running requests. Thread-safe.
class Batch {
 public:
  // `copies` may be null.
  explicit Batch(std::shared_ptr<Policy> policy, Setup setup = {}, std::shared_ptr<CopyQueue> copies = {});

  // Indexes the prompt without holding up steps, then admits the request. Reusing an id replaces it.
  void start(uint32_t request_id, std::shared_ptr<LiveIndex> index, const std::string& role, Tokens prompt,
             Members member = 1, std::shared_ptr<Usage> usage = {});

  // Observes each row's new tokens, proposes its next draft, and then sizes the drafts together.
  // Throws invalid_argument, having changed nothing, if the columns do not fit together.
  void step(const StepInput& step, Drafts& drafts);

  // Call it after sending a step's answer. It learns from that step, and looks for copies in another spelling.
  void run_deferred();

  size_t request_count();
  double usual_price();
  // Why the engine has had no drafts for a while. Empty if it has, or if there is only nothing to copy.
  std::string stop_reason();

 private:
  struct Request {
    std::shared_ptr<LiveIndex> index;
    std::shared_ptr<const int> ticket;
    Role* role;
    Members member;
    uint32_t document;           // In the session corpus; output is appended to it.
    std::vector<Token> context;  // At least the last kMaxMatch tokens.
    size_t prompt_len;
    std::shared_ptr<Usage> usage;  // May be null.
    uint32_t output_len = 0;
    Draft draft = {};
  };

  // One request's part of a step.
  struct Row {
    Tokens written, proposal;
    uint32_t verified_len, max_draft_len;
    bool finished;
    Request* request = nullptr;
  };

  void draft_rows(std::span<const Row> rows, float price);
  void finish(Request& request);
  void study(Request& request);
  // Learns from the last draft, and indexes the new tokens. This and `propose` need the session's lock.
  void observe(Request& request, const Row& row);
  // Leaves in `request.draft` the longest draft that might pay.
  void propose(Request& request, const Row& row, float price);
  // Cuts the drafts to the lengths that do pay, within the step's budget.
  void cut_drafts(std::span<Draft* const> drafts, const StepInput& step);
  // Cuts them to the one of `uniform_lens_` that pays best.
  void cut_uniformly(std::span<Draft* const> drafts, const StepInput& step, size_t trusted);
  // The step's, with the context that its drafts had.
  Timing timing_of(const StepInput& step) const;
  void note_obstacles(const StepInput& step, const Drafts& drafts, float price);

  const std::shared_ptr<Policy> policy_;
  const std::shared_ptr<CopyQueue> copies_;
  std::vector<uint32_t> uniform_lens_;  // Sorted.
  std::mutex mutex_;
  std::unordered_map<uint32_t, Request> requests_;
  std::vector<uint32_t> stepped_ids_;  // The requests that wrote in the last step, until they are studied.
  StepCost cost_;
  uint32_t late_steps_ = 0, roomless_steps_ = 0, costly_steps_ = 0, stepless_starts_ = 0;  // Each in a row.
  std::chrono::steady_clock::time_point stepless_since_;
  size_t drafted_ = 0;  // In the last step, before it was cut to its budget.
  bool is_hurried_ = false;
  float scarcity_ = 0;  // While tokens are short, a token costs what another request would have saved with it.
  ThreadPool thread_pool_;
};

}  // namespace agspec
