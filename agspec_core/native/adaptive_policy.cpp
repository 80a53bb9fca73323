#include "adaptive_policy.h"

#include "draft_lens.h"
#include "polling.h"

namespace agspec {
namespace {

constexpr uint32_t kTrustedMatch = 16;  // While a match this long goes on, no new voters are sought.
constexpr uint32_t kRenameMatch = 2;
constexpr float kHabitRate = 0.12f, kHitRate = 0.01f;
constexpr float kChanceMargin = 0.01f;  // A token less likely than its price and this is never drafted.
constexpr float kFirstTokenBonus = 2;   // In steps: more than any price at which there are drafts.

MergeModel::Evidence evidence_of(const Poll& poll, size_t depth) {
  auto at = static_cast<uint32_t>(depth);
  if (poll.is_empty()) return {MergeModel::kRetrievalSilent, at, 0, 0};
  if (poll.winner().token == poll.proposed) return {MergeModel::kAgree, at, poll.winner().chance, 0};
  const Poll::Candidate* candidate = poll.find(poll.proposed);
  return {MergeModel::kDisagree, at, poll.winner().chance, candidate ? candidate->chance : 0};
}

void note_rename(Trail& trail, const Poll& poll, Token truth) {
  Rename& rename = trail.rename_of(poll.favourite);
  bool known = rename.from == poll.favourite;
  if (poll.favourite != truth && poll.favourite_len >= kRenameMatch)
    rename = {poll.favourite, truth, known && rename.to == truth ? rename.repeats + 1 : 0, trail.course.written};
  else if (known && poll.favourite == truth)
    rename = {};
}

// For a context that comes with no request behind it: follows it as if the model had just written it.
void rehearse(Tokens context, Voters& voters, const Polling& polling) {
  Trail& trail = polling.trail;
  for (size_t len = 1; len < context.size(); ++len) {
    voters.gather(context.first(len));
    if (voters.all().empty()) continue;
    const Poll& poll = polling.hold(voters.all(), context.first(len), trail.course);
    trail.hit_rate += kHitRate * ((poll.winner().token == context[len]) - trail.hit_rate);
    trail.course.follow(poll, context[len]);
    voters.advance(context[len]);
    trail.votes.clear(), trail.polls.clear();
  }
}

}  // namespace

void AdaptivePolicy::check(const Session& session) const {
  if (session.engine() != Engine::kRecent) throw std::invalid_argument("the adaptive policy needs its own index");
}

void AdaptivePolicy::propose(const Session& session, const Question& question, Draft& draft) {
  draft.clear();
  if (!draft.notes) draft.notes = std::make_shared<Trail>();
  auto& trail = static_cast<Trail&>(*draft.notes);
  trail.votes.clear(), trail.polls.clear();
  if (question.context.empty() || question.max_len == 0 || question.price >= 1) return;

  thread_local std::vector<Token> text;  // The context, then the draft.
  thread_local std::vector<Voter> storage;
  thread_local std::vector<float> alive;
  Tokens context = last(question.context, kMaxMatch);
  text.assign(context.begin(), context.end());
  alive.assign(1, 1);

  std::lock_guard lock(mutex_);
  Voters voters(session, global_.get(), question.document, storage);
  Polling polling{model_, shapes_, session.habits(), trail};
  if (question.document == kNone) rehearse(context, voters, polling);
  Course course = trail.course;
  Tokens proposal = question.proposal;  // What is left of it, while the draft follows it.
  // Given no draft, the engine would verify the whole proposal. So its first token is drafted at any price.
  size_t shortest = !proposal.empty();
  size_t longest = std::min<size_t>(question.max_len, std::max<size_t>(question.role.cap, proposal.size()));
  bool goes_on = false;
  for (uint32_t match_len = 0;;) {
    if (match_len < kTrustedMatch || voters.all().empty()) {
      voters.gather(text);
      if (course.drift > 0) voters.resume(course.broke_off(), text);
    }
    voters.nominate(course.anchor, text);
    if (draft.tokens.empty())
      for (Place place : trail.skippers) voters.nominate(place, text);
    if (voters.all().empty() && proposal.empty()) break;

    Poll& poll = voters.all().empty() ? polling.abstain() : polling.hold(voters.all(), text, course);
    float chance = choose(poll, proposal, draft.tokens.size());
    alive.push_back(alive.back() * chance);
    if (alive.back() < question.price + kChanceMargin && draft.tokens.size() >= shortest) break;
    goes_on = draft.tokens.size() == longest;
    if (goes_on) break;

    bool is_proposed = poll.chosen == poll.proposed;
    proposal = is_proposed ? proposal.subspan(1) : Tokens();
    const Poll::Candidate* candidate = poll.find(poll.chosen);
    if (!is_proposed && draft.corpus == kNoCorpus) {
      const Voter& any = voters.all().front();  // A rename has no place of its own.
      draft.corpus = candidate->place.corpus == kNoCorpus ? any.place.corpus : candidate->place.corpus;
      draft.match_len = candidate->match_len, draft.form = candidate->form;
    }
    draft.tokens.push_back(poll.chosen);
    draft.chances.push_back(chance);
    text.push_back(poll.chosen);
    course.follow(poll, poll.chosen);
    match_len = candidate ? candidate->match_len : 0;
    voters.advance(poll.chosen);
  }
  estimate_savings(alive, goes_on, question.price, draft);
  for (size_t len = 1; shortest && len < draft.savings.size(); ++len) draft.savings[len] += kFirstTokenBonus;
}

// The likelier token wins. Comparing the two whole drafts that would follow was no better, for twice the work.
float AdaptivePolicy::choose(Poll& poll, Tokens proposal, size_t depth) const {
  poll.chosen = poll.winner().token;
  if (proposal.empty()) return poll.winner().chance;
  poll.proposed = proposal.front();
  poll.evidence = evidence_of(poll, depth);
  auto [proposed, retrieved] = merge_.chances(poll.evidence);
  if (proposed >= retrieved) poll.chosen = poll.proposed;
  return std::max(proposed, retrieved);
}

// Each written token that followed what a poll assumed tells that poll's truth, verified or not.
void AdaptivePolicy::learn(Session& session, Role&, const Draft& draft, const Verdict& verdict) {
  for (Token truth : verdict.written) session.habits().wrote(truth);
  if (!draft.notes) return;

  auto& trail = static_cast<Trail&>(*draft.notes);
  size_t votes_start = 0;
  bool on_course = true;
  for (size_t i = 0; i < verdict.written.size(); ++i) {
    if (on_course && i < trail.polls.size()) {
      const Poll& poll = trail.polls[i];
      Token truth = verdict.written[i];
      on_course = poll.chosen == truth;
      if (poll.proposed != kNone) merge_.learn(poll.evidence, poll.proposed == truth, poll.winner().token == truth);
      if (!poll.is_empty()) {
        learn_poll(poll, std::span(trail.votes).first(poll.votes_end).subspan(votes_start), truth, session.habits());
        votes_start = poll.votes_end;
        trail.hit_rate += kHitRate * ((poll.winner().token == truth) - trail.hit_rate);
        note_rename(trail, poll, truth);
      }
      trail.course.follow(poll, truth);
      std::ranges::transform(poll.candidates, trail.skippers.begin(), &Poll::Candidate::place);
    } else {
      trail.course.skip();
    }
    for (Place& place : trail.skippers) ++place.offset;
  }
}

void AdaptivePolicy::learn_poll(const Poll& poll, std::span<const Poll::Vote> votes, Token truth, Habits& habits) {
  float total = 1, right = 0;
  for (const Poll::Vote& vote : votes) total += vote.weight, right += vote.token == truth ? vote.weight : 0;
  for (const Poll::Vote& vote : votes)
    model_.note(vote.ballot, vote.weight / total - (vote.token == truth ? vote.weight / right : 0));
  for (const Poll::Candidate& each : std::span(poll.candidates).first(poll.finalist_count)) {
    float error = each.chance - (each.token == truth);
    model_.note(each.finalist, error);
    habits.adjust(each.slots, -kHabitRate * error);
  }
}

void AdaptivePolicy::study() {
  std::lock_guard lock(mutex_);
  model_.study();
}

void AdaptivePolicy::set_global(std::shared_ptr<const GlobalCorpus> global) {
  std::lock_guard lock(mutex_);
  global_.swap(global);
}

void AdaptivePolicy::set_shapes(TokenShapes shapes) {
  std::lock_guard lock(mutex_);
  shapes_ = std::move(shapes);
}

std::vector<float> AdaptivePolicy::weights() {
  std::lock_guard lock(mutex_);
  model_.study();
  return model_.weights();
}

}  // namespace agspec
