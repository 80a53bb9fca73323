#pragma once

#include <unordered_map>

#include "policy/policy.h"
#include "runtime/copies.h"
#include "runtime/thread_pool.h"

namespace agspec {

using Column = std::span<const uint32_t>;

// StepInput and Drafts mirror StepRequest and StepResponse in engine.proto, which documents their fields.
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
  std::vector<float> chances;  // Each drafted token has a probability here, if the policy estimates them.
};

// These are the fields of EngineSetup in engine.proto that bear on a draft's length.
struct Setup {
  std::vector<uint32_t> graph_sizes = {};
  std::vector<uint32_t> uniform_lens = {};
  std::vector<Timing> timings = {};
};

// Counts the tokens that a session's requests have written, and how many came from AgSpec's drafts.
struct Usage : std::enable_shared_from_this<Usage> {
  std::atomic<uint64_t> output_tokens = 0, accepted_tokens = 0;
};

// Drafts for a context that belongs to no request, without indexing or learning anything.
Draft draft_once(Policy& policy, LiveIndex& index, Tokens context, const std::string& role, Members member = 1);

// Drafts for one engine's running requests. The class is thread-safe.
class Batch {
 public:
  // `copies`, if not null, gets text that requests copy with other escapes or indentation, to be indexed that way.
  explicit Batch(std::shared_ptr<Policy> policy, Setup setup = {}, std::shared_ptr<CopyQueue> copies = {});

  // Indexes the prompt without holding up steps, then admits the request. A reused id replaces the old request.
  // `role` names the calling agent, and `member` is the session's bit among the sessions that share `index`.
  void start(uint32_t request_id, std::shared_ptr<LiveIndex> index, const std::string& role, Tokens prompt,
             Members member = 1, std::shared_ptr<Usage> usage = {});

  // Observes each row's new tokens, proposes its next draft, and then sizes the drafts together.
  // Throws invalid_argument, having changed nothing, if the columns do not fit together.
  void step(const StepInput& step, Drafts& drafts);

  // Learns from the last step, and looks for text to put in `copies`. Call this after sending the step's answer.
  void run_deferred();

  size_t request_count();
  // Returns a drafted token's price in a recent step: the time to verify the token, as a fraction of a step.
  double usual_price();
  // Returns why the engine has had no drafts for a while. The reason is empty if there were drafts, or nothing to copy.
  std::string stop_reason();

 private:
  struct Request {
    std::shared_ptr<LiveIndex> index;
    std::shared_ptr<const int> ticket;  // The index counts its running requests by the copies of this pointer.
    Role* role;
    Members member;
    uint32_t document;           // Output is appended to this document of the session corpus.
    std::vector<Token> context;  // The context keeps at least the last kMaxMatch tokens.
    size_t prompt_len;
    std::shared_ptr<Usage> usage;  // The usage may be null.
    uint32_t output_len = 0;
    Draft draft = {};
  };

  // A row is one request's part of a step.
  struct Row {
    Tokens written, proposal;  // The proposal is the draft of vLLM's own drafter, if it has one.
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
  // Cuts all drafts to the best of `uniform_lens_`. The cost model is reliable up to `trusted` drafted tokens a step.
  void cut_uniformly(std::span<Draft* const> drafts, const StepInput& step, size_t trusted);
  // Returns the step's timing, with the mean context of its drafted tokens filled in.
  Timing timing_of(const StepInput& step) const;
  void note_obstacles(const StepInput& step, const Drafts& drafts, float price);

  const std::shared_ptr<Policy> policy_;
  const std::shared_ptr<CopyQueue> copies_;
  std::vector<uint32_t> uniform_lens_;  // If not empty, the engine pads all drafts to one of these ascending lengths.
  std::mutex mutex_;
  std::unordered_map<uint32_t, Request> requests_;
  std::vector<uint32_t> stepped_ids_;  // These requests wrote in the last step, and `run_deferred` has yet to run.
  StepCost cost_;
  // These count unbroken runs of steps or starts, for `stop_reason`.
  uint32_t late_steps_ = 0;
  uint32_t roomless_steps_ = 0;
  uint32_t costly_steps_ = 0;
  uint32_t stepless_starts_ = 0;
  std::chrono::steady_clock::time_point stepless_since_;
  size_t drafted_ = 0;  // The last step drafted this many tokens before they were cut to its budget.
  bool is_hurried_ = false;
  float scarcity_ = 0;  // Under a tight budget, a token costs what another request would have saved with it.
  ThreadPool thread_pool_;
};

}  // namespace agspec
