#include "runtime/batch.h"

#include <numeric>
#include <utility>

namespace agspec {
namespace {

constexpr float kScarcityRate = 0.1f;  // Each step has this weight in the moving average `scarcity_`.
// A price is the time that verifying one drafted token takes, as a fraction of a step.
constexpr float kHopelessPrice = 0.7f;
// A short context takes at most this fraction off the price, as no token is free.
constexpr float kMostDiscount = 0.9f;
// `stop_reason` reports an obstacle once it has lasted for this many steps, or request starts, in a row.
constexpr uint32_t kStoppedSteps = 40;
constexpr uint32_t kStoppedLateSteps = 3;
constexpr uint32_t kStoppedStarts = 3;
constexpr uint32_t kMaxPaddedRequests = 4096;  // This limit bounds the work that a wrong request count can cause.
constexpr std::chrono::seconds kLongestPrefill(60);
// Choosing a token takes about a microsecond. After a step that drafts more tokens than this, the next is hurried: it
// follows long matches without choosing.
constexpr size_t kUnhurriedTokens = 1024;
constexpr size_t kLongCopy = 16;  // A hurried step does not index an accepted draft of this length or more.
// When a request copies text in another spelling, such as JSON's, this many of the source's tokens around the copied
// place are indexed again in that spelling. Most copies are short, so the first such piece is short too.
constexpr size_t kSourceBefore = 96;
constexpr size_t kFirstSourceAfter = 160;
constexpr size_t kSourceAfter = 384;

void check(const StepInput& step) {
  for (Column column : {step.offsets, step.token_counts, step.verified_lens, step.max_draft_lens, step.finished})
    if (column.size() != step.request_ids.size())
      throw std::invalid_argument("every column of a step needs one entry for each request id");
  if (std::accumulate(step.token_counts.begin(), step.token_counts.end(), size_t{0}) != step.tokens.size())
    throw std::invalid_argument("a step's token counts must add up to the number of its tokens");
  if (!step.proposal_lens.empty() && step.proposal_lens.size() != step.request_ids.size())
    throw std::invalid_argument("a step's proposal lengths need one entry for each request id, or none");
  if (std::accumulate(step.proposal_lens.begin(), step.proposal_lens.end(), size_t{0}) != step.proposals.size())
    throw std::invalid_argument("a step's proposal lengths must add up to the number of its proposed tokens");
  check_tokens(step.tokens);
  check_tokens(step.proposals);
  thread_local std::vector<uint32_t> ids;
  ids.assign(step.request_ids.begin(), step.request_ids.end());
  std::ranges::sort(ids);
  if (std::ranges::adjacent_find(ids) != ids.end()) throw std::invalid_argument("a step has two rows for one request");
}

Tokens take(Tokens& tokens, size_t count) {
  Tokens taken = tokens.first(count);
  tokens = tokens.subspan(count);
  return taken;
}

void add_row(Drafts& drafts, const Draft& draft) {
  drafts.draft_lens.push_back(static_cast<uint32_t>(draft.tokens.size()));
  drafts.match_lens.push_back(draft.match_len);
  drafts.corpora.push_back(draft.corpus);
  drafts.forms.push_back(draft.form);
  drafts.tokens.insert(drafts.tokens.end(), draft.tokens.begin(), draft.tokens.end());
  for (size_t i = 0; i < std::min(draft.tokens.size(), draft.chances.size()); ++i)
    drafts.chances.push_back(draft.chances[i]);
}

// The result is valid until this thread's next call.
std::span<const Savings* const> savings_of(std::span<Draft* const> drafts) {
  thread_local std::vector<const Savings*> savings;
  savings.clear();
  for (const Draft* draft : drafts) savings.push_back(&draft->savings);
  return savings;
}

void cut(Draft& draft, size_t len) {
  draft.tokens.resize(std::min(len, draft.tokens.size()));
  if (len == 0) draft.clear();
}

// Cuts the drafts to `budget` tokens in all, and returns the steps that the best token left out would have saved.
float cut_to_budget(std::span<Draft* const> drafts, const StepCost& cost, uint32_t budget) {
  thread_local std::vector<uint32_t> lens;
  float forgone = divide_budget(savings_of(drafts), cost, budget, lens);
  for (size_t row = 0; row < drafts.size(); ++row)
    if (!drafts[row]->savings.empty()) cut(*drafts[row], lens[row]);
  return forgone;
}

}  // namespace

Draft draft_once(Policy& policy, LiveIndex& index, Tokens context, const std::string& role, Members member) {
  policy.check(index.text());
  check_tokens(context);
  Draft draft;
  auto lock = index.lock_for_step();
  DraftQuery query{context, kNone, policy.role(role), kNone, float(policy.pricing.price)};
  query.member = member;
  policy.propose(index.text(), query, draft);
  cut_to_budget(std::array{&draft}, StepCost(policy.pricing), kNone);
  return draft;
}

Batch::Batch(std::shared_ptr<Policy> policy, Setup setup, std::shared_ptr<CopyQueue> copies)
    : policy_(std::move(policy)),
      copies_(std::move(copies)),
      uniform_lens_(std::move(setup.uniform_lens)),
      cost_(policy_->pricing, std::move(setup.graph_sizes)) {
  std::erase_if(uniform_lens_, [](uint32_t len) { return len > kMaxMatch; });
  std::ranges::sort(uniform_lens_);
  cost_.seed(std::move(setup.timings));
}

void Batch::start(uint32_t request_id, std::shared_ptr<LiveIndex> index, const std::string& role, Tokens prompt,
                  Members member, std::shared_ptr<Usage> usage) {
  policy_->check(index->text());
  auto ticket = index->ticket;
  uint32_t document = index->add_prompt(prompt);
  Tokens tail = last(prompt, kMaxMatch);
  Request request{std::move(index), std::move(ticket),          &policy_->role(role), member,
                  document,         {tail.begin(), tail.end()}, prompt.size(),        std::move(usage)};
  std::lock_guard lock(mutex_);
  if (stepless_starts_ == 0) stepless_since_ = std::chrono::steady_clock::now();
  ++stepless_starts_;
  requests_.insert_or_assign(request_id, std::move(request));
}

void Batch::step(const StepInput& step, Drafts& drafts) {
  auto started = std::chrono::steady_clock::now();
  check(step);
  for (auto* column : {&drafts.draft_lens, &drafts.match_lens, &drafts.corpora, &drafts.forms, &drafts.tokens,
                       &drafts.lost_request_ids})
    column->clear();
  drafts.chances.clear();

  std::lock_guard lock(mutex_);
  stepped_ids_.clear();
  cost_.observe(timing_of(step));
  auto price = std::max(static_cast<float>(cost_.usual_price()), scarcity_);
  is_hurried_ = drafted_ > kUnhurriedTokens;
  Draft none;
  std::vector<Draft*> chosen;
  std::vector<Row> rows;
  Tokens tokens = step.tokens;
  Tokens proposals = step.proposals;
  for (size_t i = 0; i < step.request_ids.size(); ++i) {
    Row row{take(tokens, step.token_counts[i]), take(proposals, step.proposal_lens.empty() ? 0 : step.proposal_lens[i]),
            step.verified_lens[i], step.max_draft_lens[i], step.finished[i] != 0};
    auto entry = requests_.find(step.request_ids[i]);
    if (entry == requests_.end() || entry->second.output_len != step.offsets[i]) {
      drafts.lost_request_ids.push_back(step.request_ids[i]);
      chosen.push_back(&none);
    } else {
      row.request = &entry->second;
      rows.push_back(row);
      if (!row.written.empty() && policy_->enabled) stepped_ids_.push_back(step.request_ids[i]);
      chosen.push_back(&entry->second.draft);
    }
  }
  draft_rows(rows, price);
  drafted_ = 0;
  for (const Draft* draft : chosen) drafted_ += draft->tokens.size();
  cut_drafts(chosen, step);

  for (const Draft* draft : chosen) add_row(drafts, *draft);
  for (uint32_t request_id : drafts.lost_request_ids) requests_.erase(request_id);
  for (size_t i = 0; i < step.request_ids.size(); ++i)
    if (step.finished[i]) requests_.erase(step.request_ids[i]);
  if (chosen.empty()) return;
  note_obstacles(step, drafts, price);
  policy_->count_step(std::chrono::steady_clock::now() - started, step.late_steps, step.drafter_accepted_tokens,
                      step.gain);
}

// One thread takes all of a session's rows, in their order, so that the drafts do not depend on the threads.
void Batch::draft_rows(std::span<const Row> rows, float price) {
  auto session = [&](const Row* row) { return policy_->allows_any_order() ? row->request->index.get() : nullptr; };
  std::vector<const Row*> sorted;
  for (const Row& row : rows) sorted.push_back(&row);
  std::ranges::stable_sort(sorted, {}, session);
  std::vector<size_t> starts;
  for (size_t i = 0; i < sorted.size(); ++i)
    if (i == 0 || session(sorted[i]) != session(sorted[i - 1])) starts.push_back(i);
  starts.push_back(sorted.size());
  thread_pool_.each(starts.size() - 1, [&](size_t number) {
    for (size_t i = starts[number]; i < starts[number + 1]; ++i) {
      Request& request = *sorted[i]->request;
      auto index_lock = request.index->lock_for_step();
      observe(request, *sorted[i]);
      propose(request, *sorted[i], price);
    }
  });
  for (const Row& row : rows) {
    policy_->settle(row.request->draft);  // What sessions share is updated in order, after the parallel part.
    if (row.finished) finish(*row.request);
  }
}

Timing Batch::timing_of(const StepInput& step) const {
  Timing timing = step.timing;
  // Padding and a model drafter's tokens are spread over all requests.
  double rest = timing.drafted_tokens;
  double total = 0;
  for (size_t i = 0; i < step.request_ids.size(); ++i) {
    auto entry = step.verified_lens[i] ? requests_.find(step.request_ids[i]) : requests_.end();
    if (entry == requests_.end()) continue;
    double tokens = std::min<double>(step.verified_lens[i], rest);
    total += tokens * (entry->second.prompt_len + entry->second.output_len);
    rest -= tokens;
  }
  if (timing.drafted_tokens) timing.drafted_context = (total + rest * timing.mean_context()) / timing.drafted_tokens;
  return timing;
}

void Batch::observe(Request& request, const Row& row) {
  LiveText& text = request.index->text();
  uint32_t accepted = 0;
  if (!row.written.empty())
    accepted = policy_->observe(text, *request.role, request.draft, row.verified_len, row.written, row.finished);
  auto& context = request.context;
  context.insert(context.end(), row.written.begin(), row.written.end());
  if (context.size() > 2 * kMaxMatch) context.erase(context.begin(), context.end() - kMaxMatch);
  request.output_len += static_cast<uint32_t>(row.written.size());
  if (request.usage) {
    request.usage->output_tokens += row.written.size();
    request.usage->accepted_tokens += accepted;
  }
  // A long accepted draft is a copy of text that the index has already, and indexing it is most of a hurried step.
  bool is_copy = is_hurried_ && accepted >= kLongCopy && text.index_kind == IndexKind::kHashChains;
  text.session_corpus.append(request.document, row.written, is_copy ? accepted : 0);
}

void Batch::finish(Request& request) {
  auto index_lock = request.index->lock_for_step();
  LiveText& text = request.index->text();
  policy_->finish(text, Tokens(text.session_corpus.document(request.document).tokens).last(request.output_len));
}

void Batch::run_deferred() {
  {
    std::lock_guard lock(mutex_);
    for (uint32_t request_id : std::exchange(stepped_ids_, {}))
      if (auto entry = requests_.find(request_id); entry != requests_.end()) study(entry->second);
  }
  policy_->run_deferred();
}

// Lets the policy learn from what the request wrote, and queues any text that it is copying in another spelling.
void Batch::study(Request& request) {
  auto index_lock = request.index->lock_for_step();
  auto [written, text, end, is_confirmed] = policy_->study(request.index->text(), request.draft, request.document);
  if (text.empty() || !copies_) return;
  size_t start = end - std::min(end, kSourceBefore);
  Tokens source = first(text, end + (is_confirmed ? kSourceAfter : kFirstSourceAfter)).subspan(start);
  Copy copy{request.index, {written.begin(), written.end()}, {source.begin(), source.end()}, end - start};
  index_lock.unlock();
  copies_->put(std::move(copy));
}

void Batch::propose(Request& request, const Row& row, float price) {
  uint32_t max_len = row.finished || !policy_->enabled ? 0 : row.max_draft_len;
  Draft& draft = request.draft;
  // A longer context makes a token cost more, but that is ignored where all drafts are padded to one length.
  float surcharge = uniform_lens_.empty() ? cost_.surcharge(request.prompt_len + request.output_len) : 0;
  surcharge = std::max(surcharge, -kMostDiscount * price);
  DraftQuery query{request.context,   request.document, *request.role, max_len,
                   price + surcharge, row.proposal,     is_hurried_};
  query.member = request.member;
  policy_->propose(request.index->text(), query, draft);
  // `savings[len]` is the time, in steps, that a draft of `len` tokens is expected to save.
  for (size_t len = 1; len < draft.savings.size(); ++len) draft.savings[len] -= surcharge * len;
  draft.proposed_len = common_prefix(draft.tokens, row.proposal);
  // A draft without probabilities cannot be weighed against the model drafter's proposal, so it may only extend that.
  if (draft.chances.empty() && draft.proposed_len < row.proposal.size()) draft.clear();
}

void Batch::cut_drafts(std::span<Draft* const> drafts, const StepInput& step) {
  // The cost model is trusted only for steps near the sizes that it has timed. The engine would verify the proposals
  // anyway, so they do not count against that limit.
  size_t trusted = size_t{cost_.trusted_tokens()} + step.proposals.size();
  if (!uniform_lens_.empty()) return cut_uniformly(drafts, step, trusted);
  auto budget = static_cast<uint32_t>(std::min<size_t>(step.draft_budget ? step.draft_budget : kNone, trusted));
  scarcity_ += kScarcityRate * (cut_to_budget(drafts, cost_, budget) - scarcity_);
}

void Batch::cut_uniformly(std::span<Draft* const> drafts, const StepInput& step, size_t trusted) {
  if (drafted_ == 0) return;
  // Requests that the sidecar does not know are padded too.
  auto running = static_cast<uint32_t>(std::ranges::count(step.finished, 0u));
  uint32_t requests = std::clamp(cost_.requests(), running, std::max(running, kMaxPaddedRequests));
  thread_local std::vector<uint32_t> lens;
  lens.clear();
  for (uint32_t len : uniform_lens_) {
    size_t tokens = size_t{requests} * len;
    if (step.draft_budget && tokens > step.draft_budget) break;
    if (len > 0 || step.proposals.empty()) lens.push_back(len);  // Without a draft, a row gets its whole proposal.
    // One length beyond the trusted tokens is kept, or no longer length might ever be tried.
    if (tokens > trusted) break;
  }
  uint32_t len = 0;
  if (std::ranges::any_of(drafts, [](const Draft* draft) { return !draft->savings.empty(); })) {
    len = best_uniform_len(savings_of(drafts), requests, cost_, lens);
  } else if (!lens.empty()) {  // The policy has chosen the lengths, so their total is kept.
    len =
        std::ranges::min(lens, {}, [&](uint32_t each) { return std::abs(double(each) * requests - double(drafted_)); });
  }
  for (Draft* draft : drafts) cut(*draft, len);
}

void Batch::note_obstacles(const StepInput& step, const Drafts& drafts, float price) {
  bool has_room = std::ranges::any_of(step.max_draft_lens, [](uint32_t len) { return len > 0; });
  stepless_starts_ = 0;
  late_steps_ = step.late_steps ? late_steps_ + 1 : 0;
  roomless_steps_ = has_room ? 0 : roomless_steps_ + 1;
  costly_steps_ = drafts.tokens.empty() && price > kHopelessPrice ? costly_steps_ + 1 : 0;
}

std::string Batch::stop_reason() {
  std::lock_guard lock(mutex_);
  if (stepless_starts_ >= kStoppedStarts && std::chrono::steady_clock::now() - stepless_since_ > kLongestPrefill)
    return "the engine starts requests but asks for no drafts; its log and /metrics name the plugin's fault";
  if (late_steps_ >= kStoppedLateSteps)
    return "drafts come too late; give the sidecar a core of its own, or raise step-timeout-ms";
  if (roomless_steps_ >= kStoppedSteps)
    return "the engine leaves no room for drafts; prompts fill its batches, or its CPU build serves sampled requests";
  if (costly_steps_ >= kStoppedSteps) return "at this load a drafted token costs more than it saves";
  return "";
}

double Batch::usual_price() {
  std::lock_guard lock(mutex_);
  return cost_.usual_price();
}

size_t Batch::request_count() {
  std::lock_guard lock(mutex_);
  return requests_.size();
}

}  // namespace agspec
