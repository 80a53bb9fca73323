#include "adaptive_policy.h"

#include "draft_lens.h"
#include "polling.h"

namespace agspec {
namespace {

constexpr uint32_t kTrustedMatch = 16;  // While a match this long goes on, no new voters are sought.
constexpr uint32_t kRenameMatch = 2;
constexpr float kHabitRate = 0.12f, kHitRate = 0.01f;
constexpr float kChanceMargin = 0.01f;  // A token less likely than its price and this is never drafted.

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
  bool goes_on = false;
  for (uint32_t match_len = 0;;) {
    if (match_len < kTrustedMatch || voters.all().empty()) {
      voters.gather(text);
      if (course.drift > 0) voters.resume(course.broke_off(), text);
    }
    voters.nominate(course.anchor, text);
    if (draft.tokens.empty())
      for (Place place : trail.skippers) voters.nominate(place, text);
    if (voters.all().empty()) break;

    const Poll& poll = polling.hold(voters.all(), text, course);
    const Poll::Candidate& winner = poll.winner();
    alive.push_back(alive.back() * winner.chance);
    if (alive.back() < question.price + kChanceMargin) break;
    goes_on = draft.tokens.size() == std::min(question.max_len, question.role.cap);
    if (goes_on) break;

    if (draft.tokens.empty()) {
      const Voter& any = voters.all().front();  // A rename has no place of its own.
      draft.corpus = winner.place.corpus == kNoCorpus ? any.place.corpus : winner.place.corpus;
      draft.match_len = winner.match_len, draft.form = winner.form;
    }
    draft.tokens.push_back(winner.token);
    text.push_back(winner.token);
    course.follow(poll, winner.token);
    match_len = winner.match_len;
    voters.advance(winner.token);
  }
  estimate_savings(alive, goes_on, question.price, draft);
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
      learn_poll(poll, std::span(trail.votes).first(poll.votes_end).subspan(votes_start), truth, session.habits());
      votes_start = poll.votes_end;
      on_course = poll.winner().token == truth;
      trail.hit_rate += kHitRate * (on_course - trail.hit_rate);
      note_rename(trail, poll, truth);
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
