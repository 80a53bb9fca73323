#include "drafter.h"

#include <numeric>

#include "draft_lens.h"

namespace agspec {
namespace {

constexpr float kScarcityRate = 0.1f;

void check(const Step& step) {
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

void add_row(Drafts& drafts, const Draft& draft) {
  drafts.draft_lens.push_back(static_cast<uint32_t>(draft.tokens.size()));
  drafts.match_lens.push_back(draft.match_len);
  drafts.corpora.push_back(draft.corpus);
  drafts.forms.push_back(draft.form);
  drafts.tokens.insert(drafts.tokens.end(), draft.tokens.begin(), draft.tokens.end());
  for (size_t i = 0; i < std::min(draft.tokens.size(), draft.chances.size()); ++i)
    drafts.chances.push_back(draft.chances[i]);
}

}  // namespace

void Drafter::start(uint32_t request_id, std::shared_ptr<Session> session, const std::string& role, Tokens prompt) {
  policy_->check(*session);
  auto ticket = session->ticket;
  uint32_t document = session->add_prompt(prompt);
  Tokens tail = last(prompt, kMaxMatch);
  Request request{std::move(session), std::move(ticket), &policy_->role(role), document, {tail.begin(), tail.end()}};
  std::lock_guard lock(mutex_);
  requests_.insert_or_assign(request_id, std::move(request));
}

void Drafter::step(const Step& step, Drafts& drafts) {
  auto started = std::chrono::steady_clock::now();
  check(step);
  for (auto* column : {&drafts.draft_lens, &drafts.match_lens, &drafts.corpora, &drafts.forms, &drafts.tokens,
                       &drafts.lost_request_ids})
    column->clear();
  drafts.chances.clear();

  std::lock_guard lock(mutex_);
  policy_->study();
  cost_.observe(step.timing);
  auto price = std::max(static_cast<float>(cost_.usual_price()), scarcity_);
  Draft none;
  thread_local std::vector<Draft*> rows;
  rows.clear();
  Tokens rest = step.tokens, proposals = step.proposals;
  for (size_t row = 0; row < step.request_ids.size(); ++row) {
    Tokens written = rest.first(step.token_counts[row]);
    rest = rest.subspan(written.size());
    Tokens proposal = proposals.first(step.proposal_lens.empty() ? 0 : step.proposal_lens[row]);
    proposals = proposals.subspan(proposal.size());

    auto entry = requests_.find(step.request_ids[row]);
    if (entry == requests_.end() || entry->second.output_len != step.offsets[row]) {
      drafts.lost_request_ids.push_back(step.request_ids[row]);
      rows.push_back(&none);
    } else {
      advance(entry->second, step, row, written, proposal, price);
      rows.push_back(&entry->second.draft);
    }
  }
  // The engine would have verified the proposals without us, so they need no trust.
  size_t trusted = size_t{cost_.trusted_tokens()} + step.proposals.size();
  auto budget = static_cast<uint32_t>(std::min<size_t>(step.draft_budget ? step.draft_budget : kNone, trusted));
  scarcity_ += kScarcityRate * (share_budget(rows, cost_, budget) - scarcity_);
  for (const Draft* draft : rows) add_row(drafts, *draft);

  for (uint32_t request_id : drafts.lost_request_ids) requests_.erase(request_id);
  for (size_t row = 0; row < step.request_ids.size(); ++row)
    if (step.finished[row]) requests_.erase(step.request_ids[row]);
  if (!rows.empty())
    policy_->count_step(std::chrono::steady_clock::now() - started, step.late_steps, step.drafter_accepted_tokens);
}

void Drafter::advance(Request& request, const Step& step, size_t row, Tokens written, Tokens proposal, float price) {
  bool finished = step.finished[row];
  auto lock = request.session->lock_for_step();
  if (!written.empty())
    policy_->observe(*request.session, *request.role, request.draft, step.verified_lens[row], written, finished);

  auto& context = request.context;
  context.insert(context.end(), written.begin(), written.end());
  if (context.size() > 2 * kMaxMatch) context.erase(context.begin(), context.end() - kMaxMatch);
  request.output_len += static_cast<uint32_t>(written.size());

  request.session->append_output(request.document, written);
  uint32_t max_len = finished || !policy_->enabled ? 0 : step.max_draft_lens[row];
  policy_->propose(*request.session, {context, request.document, *request.role, max_len, price, proposal},
                   request.draft);
  request.draft.proposed_len = common_prefix(request.draft.tokens, proposal);
  // Without chances there is no telling which is right, so the draft may only extend the proposal.
  if (request.draft.chances.empty() && request.draft.proposed_len < proposal.size()) request.draft.clear();
}

double Drafter::usual_price() {
  std::lock_guard lock(mutex_);
  return cost_.usual_price();
}

size_t Drafter::request_count() {
  std::lock_guard lock(mutex_);
  return requests_.size();
}

}  // namespace agspec
