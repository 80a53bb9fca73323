#include "policy/adaptive_policy.h"

#include "length/draft_lens.h"
#include "policy/candidate_scorer.h"

namespace agspec {
namespace {

constexpr uint32_t kTrustedMatch = 16;  // While a match of this many tokens goes on, no new voters are sought.
constexpr size_t kLearningSlice = 64;   // One hold of the model's lock applies at most this many gradients.
constexpr size_t kSharingSlice = 128;   // One hold of the model's lock indexes at most this many tokens.
constexpr uint32_t kContextLead = 16;   // A reply's first contexts see this many tokens of the prompt.
constexpr uint32_t kRenameMatch = 2;    // A match of this many tokens counts as a copy.
constexpr float kBiasRate = 0.12f;      // A session's own corrections to the chances learn at this rate.
constexpr float kHitRate = 0.01f;       // The moving average of right predictions gives the latest this weight.
constexpr float kChanceMargin = 0.01f;  // A drafted token's chance must reach its price plus this margin.
constexpr float kFirstTokenBonus = 2;   // A saving of this many steps exceeds any price, so the token is drafted.

MergeModel::Evidence evidence_of(const Prediction& prediction, size_t depth) {
  auto at = static_cast<uint32_t>(depth);
  if (prediction.is_empty()) return {MergeModel::kRetrievalSilent, at, 0, 0};
  if (prediction.winner().token == prediction.proposed) return {MergeModel::kAgree, at, prediction.winner().chance, 0};
  const Prediction::Candidate* candidate = prediction.find(prediction.proposed);
  return {MergeModel::kDisagree, at, prediction.winner().chance, candidate ? candidate->chance : 0};
}

// Remembers that the model wrote `truth` where the text that it copies has another token, as when it renames something.
void note_rename(RequestState& state, const Prediction& prediction, Token truth) {
  Rename& rename = state.rename_of(prediction.majority);
  bool known = rename.from == prediction.majority;
  if (prediction.majority != truth && prediction.majority_len >= kRenameMatch)
    rename = {prediction.majority, truth, known && rename.to == truth ? rename.repeats + 1 : 0, state.cursor.written};
  else if (known && prediction.majority == truth)
    rename = {};
}

// Follows the longest match without more votes, at the last token's chance. Returns whether `longest` cut the draft.
bool copy_on(std::span<const Voter> voters, float least, size_t longest, Draft& draft, std::vector<float>& alive) {
  const Voter& leader = *std::ranges::max_element(
      voters, {}, [](const Voter& each) { return std::pair(each.match_len, each.is_edited); });
  float chance = draft.chances.back();
  for (Token token : leader.text.subspan(leader.place.offset)) {
    if (token >= kTokenLimit) break;
    alive.push_back(alive.back() * chance);
    if (alive.back() < least) break;
    if (draft.tokens.size() == longest) return true;
    draft.tokens.push_back(token);
    draft.chances.push_back(chance);
  }
  return false;
}

// Prepares the state for a context that belongs to no request, as if the model had just written that context.
void catch_up(Tokens context, Voters& voters, const CandidateScorer& scorer) {
  RequestState& state = scorer.state;
  for (size_t len = 1; len < context.size(); ++len) {
    voters.gather(context.first(len));
    if (voters.all().empty()) continue;
    const Prediction& prediction = scorer.score(voters.all(), context.first(len), state.cursor);
    state.hit_rate += kHitRate * ((prediction.winner().token == context[len]) - state.hit_rate);
    state.cursor.follow(prediction, context[len]);
    voters.advance(context[len]);
    state.forget_predictions();
  }
}

}  // namespace

void AdaptivePolicy::check(const LiveText& live_text) const {
  if (live_text.index_kind != IndexKind::kHashChains)
    throw std::invalid_argument("the adaptive policy needs its own index");
}

void AdaptivePolicy::propose(const LiveText& live_text, const DraftQuery& query, Draft& draft) {
  draft.clear();
  bool is_first = !draft.state;
  if (is_first) draft.state = std::make_shared<RequestState>();
  auto& state = static_cast<RequestState&>(*draft.state);
  state.forget_predictions();
  if (query.context.empty() || query.max_len == 0 || query.price >= 1) return;

  thread_local std::vector<Token> text;  // This holds the context, followed by the draft.
  thread_local std::vector<Voter> storage;
  thread_local std::vector<float> alive;  // Entry i is the chance that the first i tokens are all right.
  Tokens context = last(query.context, kMaxMatch);
  text.assign(context.begin(), context.end());
  alive.assign(1, 1);

  std::shared_lock lock(model_mutex_);
  uint32_t unfollowed = is_first ? kContextLead : state.cursor.written - state.contexts_at;
  for (Token token : last(context, unfollowed)) state.contexts.follow(token, traits_);
  state.contexts_at = state.cursor.written;
  Contexts contexts = state.contexts;
  bool uses_counts = query.price <= max_price_for_counts && !query.is_hurried;
  if (uses_counts) live_text.token_stats->counts.prefetch(contexts.hashes());
  Voters voters(live_text, global_.get(), shared_.get(), query.document, query.member, storage);
  CandidateScorer scorer{model_, traits_, *live_text.token_stats, state};
  if (query.document == kNone) catch_up(context, voters, scorer);
  CopyCursor cursor = state.cursor;
  Tokens proposal = query.proposal;  // This is the rest of the proposal, or empty once the draft departs from it.
  // Given no draft, the engine would verify the whole proposal. So the proposal's first token is drafted at any price.
  size_t shortest = proposal.empty() ? 0 : 1;
  size_t longest = std::min<size_t>(query.max_len, std::max<size_t>(query.role.cap, proposal.size()));
  bool goes_on = false;
  for (uint32_t match_len = 0;;) {
    if (match_len < kTrustedMatch || voters.all().empty()) {
      voters.gather(text);
      if (draft.tokens.empty()) voters.gather_variants(text, traits_);
      if (cursor.drift > 0) voters.resume(cursor.broke_off(), text);
    }
    voters.nominate(cursor.anchor, text);
    if (draft.tokens.empty())
      for (Place place : state.substitutions) voters.nominate(place, text);
    voters.drop_outdated();

    Prediction& prediction = scorer.score(voters.all(), text, cursor, uses_counts ? &contexts : nullptr);
    if (prediction.is_empty() && proposal.empty()) break;
    float chance = choose(prediction, proposal, draft.tokens.size());
    alive.push_back(alive.back() * chance);
    if (alive.back() < query.price + kChanceMargin && draft.tokens.size() >= shortest) break;
    goes_on = draft.tokens.size() == longest;
    if (goes_on) break;

    bool is_proposed = prediction.chosen == prediction.proposed;
    proposal = is_proposed ? proposal.subspan(1) : Tokens();
    const Prediction::Candidate* candidate = prediction.find(prediction.chosen);
    if (!is_proposed && draft.corpus == kNoCorpus) {
      // A token from a rename or from the token counts has no place in a corpus, and comes from the session's replies.
      draft.corpus = candidate->place.corpus == kNoCorpus ? kSessionCorpus : candidate->place.corpus;
      draft.match_len = candidate->match_len;
      draft.form = candidate->form;
    }
    draft.tokens.push_back(prediction.chosen);
    draft.chances.push_back(chance);
    text.push_back(prediction.chosen);
    cursor.follow(prediction, prediction.chosen);
    contexts.follow(prediction.chosen, traits_);
    match_len = candidate ? candidate->match_len : 0;
    voters.advance(prediction.chosen);
    if (query.is_hurried && proposal.empty() && match_len >= kTrustedMatch && !voters.all().empty()) {
      goes_on = copy_on(voters.all(), query.price + kChanceMargin, longest, draft, alive);
      break;
    }
  }
  estimate_savings(alive, draft.tokens.size(), goes_on, query.price, draft.savings);
  if (shortest > 0)
    for (size_t len = 1; len < draft.savings.size(); ++len) draft.savings[len] += kFirstTokenBonus;
}

// The likelier token wins. Comparing the two whole drafts that would follow was no better, for twice the work.
float AdaptivePolicy::choose(Prediction& prediction, Tokens proposal, size_t depth) {
  prediction.chosen = prediction.winner().token;
  if (proposal.empty()) return prediction.winner().chance;
  prediction.proposed = proposal.front();
  prediction.evidence = evidence_of(prediction, depth);
  std::lock_guard lock(mutex_);
  auto [proposed, retrieved] = merge_.chances(prediction.evidence);
  if (proposed >= retrieved) prediction.chosen = prediction.proposed;
  return std::max(proposed, retrieved);
}

// A prediction teaches the models if all earlier ones were right, whether or not the engine verified its token.
void AdaptivePolicy::learn(LiveText& live_text, Role&, const Draft& draft, const Verification& verification) {
  for (Token truth : verification.written) live_text.token_stats->wrote(truth);
  if (!draft.state) return;

  auto& state = static_cast<RequestState&>(*draft.state);
  Lessons& lessons = state.lessons;
  lessons.outcomes.clear();
  bool on_path = true;
  for (size_t i = 0; i < verification.written.size(); ++i) {
    if (on_path && i < state.predictions.size()) {
      const Prediction& prediction = state.predictions[i];
      Token truth = verification.written[i];
      on_path = prediction.chosen == truth;
      if (prediction.proposed != kNone)
        lessons.merges.push_back(
            {prediction.evidence, prediction.proposed == truth, prediction.winner().token == truth});
      if (!prediction.is_empty()) {
        learn_finalists(prediction, truth, *live_text.token_stats, lessons.gradients);
        lessons.outcomes.push_back({truth, prediction.votes_end});
        state.hit_rate += kHitRate * ((prediction.winner().token == truth) - state.hit_rate);
        note_rename(state, prediction, truth);
        if (const Prediction::Candidate* right = prediction.find(truth); right && right->match_len >= kRenameMatch)
          state.affinities.copied(right->place, state.cursor.written);
      }
      state.cursor.follow(prediction, truth);
      std::ranges::transform(prediction.candidates, state.substitutions.begin(), &Prediction::Candidate::place);
    } else {
      state.cursor.skip();
    }
    for (Place& place : state.substitutions) ++place.offset;
  }
  std::swap(lessons.votes, state.votes);
}

void AdaptivePolicy::settle(const Draft& draft) {
  if (!draft.state) return;
  auto& merges = static_cast<RequestState&>(*draft.state).lessons.merges;
  if (merges.empty()) return;
  std::lock_guard lock(mutex_);
  for (const Lessons::Merge& each : merges) merge_.learn(each.evidence, each.was_proposed, each.was_retrieved);
  merges.clear();
}

void AdaptivePolicy::learn_finalists(const Prediction& prediction, Token truth, TokenStats& token_stats,
                                     VoteModel::Gradients& gradients) const {
  for (const Prediction::Candidate& each : std::span(prediction.candidates).first(prediction.finalist_count)) {
    float error = each.chance - (each.token == truth);
    if (model_.learns() && std::abs(error) > VoteModel::kMinGradient)
      gradients.candidates.emplace_back(each.inputs, error);
    token_stats.adjust(each.slots, -kBiasRate * error);
  }
}

void AdaptivePolicy::queue_gradients(Lessons& lessons) {
  size_t start = 0;
  for (auto [truth, end] : lessons.outcomes) {
    auto votes = std::span(lessons.votes).first(end).subspan(start);
    start = end;
    float total = 1;
    float right = 0;
    for (const Prediction::Vote& vote : votes) {
      total += vote.weight;
      if (vote.token == truth) right += vote.weight;
    }
    for (const Prediction::Vote& vote : votes) {
      float gradient = vote.weight / total - (vote.token == truth ? vote.weight / right : 0);
      if (std::abs(gradient) > VoteModel::kMinGradient) lessons.gradients.voters.emplace_back(vote.features, gradient);
    }
  }
  lessons.outcomes.clear();
  std::lock_guard lock(mutex_);
  gradients_.push_back(std::exchange(lessons.gradients, {}));
}

CopySearch::Source AdaptivePolicy::study(LiveText& live_text, const Draft& draft, uint32_t document) {
  if (!draft.state) return {};
  auto& state = static_cast<RequestState&>(*draft.state);
  if (model_.learns()) queue_gradients(state.lessons);
  const Document& own = live_text.session_corpus.document(document);
  std::shared_lock lock(model_mutex_);
  size_t lead_start = own.output_start - std::min(own.output_start, kContextLead);
  for (size_t at = std::max(state.counted_len, lead_start); at < own.tokens.size(); ++at) {
    if (at >= own.output_start) live_text.token_stats->counts.add(state.counted_contexts.hashes(), own.tokens[at]);
    state.counted_contexts.follow(own.tokens[at], traits_);
  }
  state.counted_len = own.tokens.size();
  return state.copy_search.find(live_text, document, traits_);
}

void AdaptivePolicy::finish(const LiveText& live_text, Tokens reply) {
  if (!shares_ || reply.size() < 2) return;
  std::lock_guard lock(mutex_);
  finished_.push_back({{reply.begin(), reply.end()}, live_text.id, live_text.salt_hash});
}

void AdaptivePolicy::run_deferred() {
  decltype(gradients_) gradients;
  decltype(finished_) finished;
  {
    std::lock_guard lock(mutex_);
    std::swap(gradients, gradients_);
    std::swap(finished, finished_);
  }
  auto apply = [&](auto& queue) {
    for (size_t start = 0; start < queue.size(); start += kLearningSlice) {
      std::lock_guard lock(model_mutex_);
      for (size_t i = start; i < std::min(start + kLearningSlice, queue.size()); ++i)
        model_.learn(queue[i].first, queue[i].second);
    }
  };
  for (const VoteModel::Gradients& each : gradients) {
    apply(each.voters);
    apply(each.candidates);
  }
  for (const Reply& reply : finished) add_shared(reply.tokens, reply.author, reply.salt_hash);
}

void AdaptivePolicy::set_global(std::shared_ptr<const GlobalCorpus> global) {
  std::lock_guard lock(model_mutex_);
  global_.swap(global);
}

void AdaptivePolicy::set_traits(TokenTraits traits) {
  std::lock_guard lock(model_mutex_);
  traits_ = std::move(traits);
}

std::vector<float> AdaptivePolicy::weights() {
  run_deferred();
  std::shared_lock lock(model_mutex_);
  return model_.weights();
}

void AdaptivePolicy::set_weights(std::vector<float> weights) {
  std::lock_guard lock(model_mutex_);
  model_.set_weights(std::move(weights));
}

void AdaptivePolicy::share(size_t max_bytes) {
  run_deferred();
  auto corpus = max_bytes ? std::make_unique<SharedCorpus>(max_bytes) : nullptr;
  std::lock_guard sharing(sharing_mutex_);
  std::lock_guard lock(model_mutex_);
  shared_.swap(corpus);
  shares_ = max_bytes > 0;
}

void AdaptivePolicy::add_shared(Tokens reply, uint64_t author, uint64_t salt_hash) {
  check_tokens(reply);
  std::lock_guard sharing(sharing_mutex_);
  if (!shared_) return;
  {
    std::lock_guard lock(model_mutex_);
    reply = shared_->open(reply, author, salt_hash);
  }
  for (size_t from = 0; from < reply.size(); from += kSharingSlice) {
    std::lock_guard lock(model_mutex_);
    shared_->append(first(reply.subspan(from), kSharingSlice));
  }
}

std::vector<AdaptivePolicy::Reply> AdaptivePolicy::shared_replies() {
  run_deferred();
  std::vector<Reply> replies;
  std::shared_lock lock(model_mutex_);
  uint32_t end = shared_ ? shared_->document_count() : 0;
  for (uint32_t document = shared_ ? shared_->first_document() : 0; document != end && shared_; ++document) {
    const Document* reply = shared_->find(document);
    if (reply && !reply->tokens.empty()) replies.push_back({reply->tokens, 0, reply->salt_hash});
    lock.unlock();  // An engine may be waiting to write.
    lock.lock();
  }
  return replies;
}

AdaptivePolicy::SharedSize AdaptivePolicy::shared_size() {
  std::shared_lock lock(model_mutex_);
  return shared_ ? SharedSize{shared_->token_count(), shared_->bytes(), shared_->document_count()} : SharedSize{};
}

}  // namespace agspec
