#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "length/draft_lens.h"
#include "policy/copy_search.h"

namespace agspec {

enum Corpus : uint32_t { kNoCorpus, kSessionCorpus, kWorkspaceCorpus, kGlobalCorpus, kSharedCorpus, kCorpusCount };

// A policy derives from this to remember something about one request between steps.
struct PolicyState {
  virtual ~PolicyState() = default;
};

struct Draft {
  std::vector<Token> tokens;
  uint32_t match_len = 0;     // This many of the context's last tokens matched the draft's source.
  uint32_t wanted_len = 0;    // The policy wanted this length, before a document's end or a limit cut the draft.
  uint32_t proposed_len = 0;  // A model drafter also proposed this many of the draft's first tokens.
  Corpus corpus = kNoCorpus;  // The corpus and the form are those of the first token after the proposed ones.
  uint32_t form = 0;          // A Form of engine.proto says how the source was rewritten for indexing, as by escapes.
  Savings savings;  // Entry n is the steps that n tokens should save. A policy that picks the length gives none.
  std::vector<float> chances;  // Each token's chance assumes that the earlier ones are right. A policy may give none.
  std::shared_ptr<PolicyState> state;

  void clear() {
    tokens.clear();
    savings.clear();
    chances.clear();
    match_len = wanted_len = proposed_len = form = 0;
    corpus = kNoCorpus;
  }
};

struct Tally {
  uint64_t steps = 0;
  uint64_t drafted = 0;  // Only tokens that the engine verified count as drafted.
  uint64_t accepted = 0;
};

// A role is one kind of agent, such as "editor". All sessions share a role, so a role holds no text.
struct Role {
  uint32_t cap;  // No draft has more tokens than this.
  double scale;  // The policy `paper` drafts this many tokens for each matched token.
  std::array<std::array<Tally, kFormCount>, kCorpusCount> tallies = {};
};

// This mirrors MeasuredGain in engine.proto.
struct Gain {
  uint32_t micros = 0;
  uint32_t micros_alone = 0;
  uint32_t error_micros = 0;
  uint32_t doubt_micros = 0;
};

struct StepCounts {
  static constexpr double kFirstBoundSeconds = 25e-6;
  std::array<uint64_t, 13> by_time = {};  // This histogram's bounds double from bucket to bucket. The last has none.
  double seconds = 0;
  uint64_t late = 0;           // The drafts of this many steps reached the engine too late.
  uint64_t request_steps = 0;  // This and `accepted` are sums over all the tallies.
  uint64_t accepted = 0;
  uint64_t drafter_accepted = 0;
  uint64_t comparisons = 0;  // Engines have reported this many gains, and the fields below are their sums.
  double decode_seconds = 0;
  double saved_seconds = 0;
  double saved_variance = 0;
  double doubt_seconds = 0;
};

// A query asks a policy to continue one context.
struct DraftQuery {
  Tokens context;
  uint32_t document;  // This document of the session corpus holds the context's end, unless it is kNone.
  const Role& role;
  uint32_t max_len;
  float price;              // A drafted token costs roughly this fraction of a step.
  Tokens proposal = {};     // The engine's model drafter would write these tokens next.
  bool is_hurried = false;  // The step has so much to draft that a rougher chance is better than a late one.
  Members member = 1;       // This bit identifies the request's session in a group of sessions that share text.
};

// Reports what the engine made of a draft.
struct Verification {
  Tokens written;
  uint32_t verified;  // The engine verified this many of the draft's tokens.
  uint32_t accepted;
  bool finished;
};

// Chooses and sizes drafts, and keeps the roles. The class is thread-safe, but callers must hold the lock of the
// LiveText that they pass, which is the indexed text of one session or group.
class Policy {
 public:
  static constexpr double kMinScale = 0.01;
  // Clients choose role names, so past this many they all get the unnamed role.
  static constexpr size_t kMaxRoles = 256;

  Policy(uint32_t cap, double first_scale, Pricing pricing = {})
      : pricing(pricing), max_cap_(cap), first_scale_(first_scale), shared_cap_(cap) {}
  virtual ~Policy() = default;

  const Pricing pricing;
  std::atomic<bool> enabled = true;

  void count_step(std::chrono::duration<double> time, uint32_t late_steps, uint32_t drafter_accepted, Gain gain);
  StepCounts step_counts();

  // Creates the role on first use. The reference lasts as long as the policy.
  Role& role(const std::string& name);
  std::map<std::string, Role> roles();
  // Roles that `caps` does not name get `shared_cap`. No cap exceeds the constructor's.
  void set_caps(uint32_t shared_cap, std::map<std::string, uint32_t> caps);
  void set_scale(const std::string& name, double scale);

  // Throws invalid_argument unless the policy can read the session's kind of index.
  virtual void check(const LiveText& live_text) const = 0;

  // Overwrites `draft`.
  virtual void propose(const LiveText& live_text, const DraftQuery& query, Draft& draft) = 0;

  // Counts, and learns from, a step that verified the first `verified_len` tokens of `draft`.
  // Returns how many were accepted beyond a model drafter's.
  uint32_t observe(LiveText& live_text, Role& role, const Draft& draft, uint32_t verified_len, Tokens written,
                   bool finished);
  // Returns whether requests of different sessions can be observed and drafted for in any order, to the same effect.
  virtual bool allows_any_order() const { return false; }
  // Applies the lessons of `observe` that concern all sessions. The batch calls this for a step's requests in order.
  virtual void settle(const Draft&) {}
  // Looks at what a request has written to its `document` in the session corpus, after the step's answer has gone out.
  // Returns the text that the request is copying with other escapes, indentation or line prefixes, if there is one.
  virtual CopySearch::Source study(LiveText&, const Draft&, uint32_t /* document */) { return {}; }
  // Takes a request's whole output.
  virtual void finish(const LiveText&, Tokens /* reply */) {}
  // Does the work that `observe` and `finish` put off so as not to hold up a step. The caller needs no session lock.
  virtual void run_deferred() {}

 protected:
  virtual void learn(LiveText& live_text, Role& role, const Draft& draft, const Verification& verification) = 0;

  std::mutex mutex_;  // This lock guards every Role and the counts. Drafting holds it only briefly.

 private:
  uint32_t cap_of(const std::string& name) const;

  const uint32_t max_cap_;
  const double first_scale_;
  std::map<std::string, Role> roles_;
  StepCounts step_counts_;
  uint32_t shared_cap_;
  std::map<std::string, uint32_t> caps_;
};

}  // namespace agspec
