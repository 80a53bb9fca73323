#pragma once

#include "policy/merge_model.h"
#include "policy/vote_model.h"
#include "policy/voters.h"

namespace agspec {

// Keeps the vote on one position of a draft until the true token is known. Each voter, an earlier occurrence of the
// last tokens, votes for the token that followed it.
struct Prediction {
  struct Vote {
    Token token;
    float weight;
    VoteModel::VoterInputs features;
  };
  struct Candidate {
    Token token = kNone;
    Place place;  // This is the place of the token's heaviest voter, or empty if there is none.
    uint32_t match_len = 0;
    uint32_t form = 0;  // The text at `place` is indexed in this spelling, a `Form` of engine.proto.
    // The remaining fields are set only for finalists, the candidates with enough of the vote to be scored.
    VoteModel::CandidateInputs inputs;
    TokenStats::Slots slots;  // These say where the session's biases for the token are, to adjust them later.
    float chance = 0;
  };
  static constexpr size_t kCandidates = 6;

  std::array<Candidate, kCandidates> candidates;  // The heaviest candidate comes first.
  size_t finalist_count, winner_index;
  Token majority;          // The voters alone would choose this token.
  uint32_t majority_len;   // The longest match among the voters for `majority` has this many tokens.
  size_t votes_end;        // This position's votes end at this index in `RequestState::votes`.
  Token chosen = kNone;    // The draft went on with this token.
  Token proposed = kNone;  // A model drafter proposed this token here, unless it is kNone.
  MergeModel::Evidence evidence;

  // A prediction is empty if neither the voters nor the session's token counts offered a token.
  bool is_empty() const { return finalist_count == 0; }
  const Candidate& winner() const { return candidates[winner_index]; }
  // Returns null if the token is not a candidate.
  const Candidate* find(Token token) const {
    auto found = std::ranges::find(candidates, token, &Candidate::token);
    return found == candidates.end() ? nullptr : &*found;
  }
};

// Tracks the place that a request is copying from, through small edits. Drafting advances a duplicate of the cursor, as
// if each drafted token were right.
struct CopyCursor {
  static constexpr uint32_t kAnchorMatch = 4;  // A match this long marks the place being copied from.
  static constexpr uint32_t kPatience = 48;  // The anchor is dropped after more tokens than this without such a match.

  Place anchor;           // The anchor is the place last copied from, moved on by every token written since.
  uint32_t drift = 0;     // This many tokens have passed since the anchor was last set.
  uint32_t outcomes = 0;  // Bit k says whether the vote k tokens back was right.
  uint32_t written = 0;   // The cursor has passed this many tokens. Each `written_at` below is such a count.

  void follow(const Prediction& prediction, Token token) {
    if (prediction.is_empty()) return skip();
    const Prediction::Candidate* agreeing = prediction.find(token);
    if (agreeing && agreeing->match_len >= kAnchorMatch) {
      anchor = agreeing->place;
      drift = 0;
    } else {
      ++drift;
      if (drift > kPatience) anchor = {};
    }
    outcomes = outcomes << 1 | (token == prediction.winner().token);
    skip();
  }
  void skip() {
    ++anchor.offset;
    ++written;
  }
  Place broke_off() const { return {anchor.corpus, anchor.document, anchor.offset - drift}; }
};

// The model wrote `to` where its source had `from`: a new name, say, or another indentation.
struct Rename {
  Token from = kNone, to = kNone;
  uint32_t repeats = 0;
  uint32_t written_at = 0;
};

// Records how often and how lately a request has copied from each stretch of text. Colliding stretches share a slot.
class Affinities {
 public:
  void copied(Place place, uint32_t written) {
    Slot& slot = slots_[hash(place) % slots_.size()];
    slot = {hash(place), slot.key == hash(place) ? slot.count + 1 : 1, written};
  }
  // Returns a bucket from 0 to 15, where 0 means that no copy from the stretch is on record.
  uint8_t bucket(Place place, uint32_t written) const {
    const Slot& slot = slots_[hash(place) % slots_.size()];
    if (slot.key != hash(place)) return 0;
    auto passed = [](uint32_t value, std::initializer_list<uint32_t> bounds) {
      return std::ranges::count_if(bounds, [&](uint32_t bound) { return value > bound; });
    };
    return 1 + 5 * passed(slot.count, {2, 12}) + passed(written - slot.written_at, {3, 12, 48, 200});
  }

 private:
  struct Slot {
    uint32_t key = 0;
    uint32_t count = 0;
    uint32_t written_at = 0;
  };
  static uint32_t hash(Place place) { return mix(mix(place.corpus, place.document), place.offset >> 8); }
  std::array<Slot, 128> slots_;
};

// Holds what one step of a request has to teach the models that all sessions share.
struct Lessons {
  struct Merge {
    MergeModel::Evidence evidence;
    bool was_proposed, was_retrieved;  // These say whether the model drafter's token, and the vote's, was right.
  };
  std::vector<Merge> merges;
  // An outcome is a written token, with the index in `votes` where the votes on its position end.
  struct Outcome {
    Token truth;
    size_t votes_end;
  };
  std::vector<Prediction::Vote> votes;
  std::vector<Outcome> outcomes;
  VoteModel::Gradients gradients;
};

// Holds what the adaptive policy remembers about one request.
struct RequestState final : PolicyState {
  std::vector<Prediction::Vote> votes;
  std::vector<Prediction> predictions;
  CopyCursor cursor;
  Affinities affinities;
  // A copy goes on at one of these places if the last token replaced a token of its source.
  std::array<Place, Prediction::kCandidates> substitutions;
  std::array<Rename, 64> renames;
  float hit_rate = 0.5f;  // This is a moving average of how often the vote was right.
  Lessons lessons;
  Contexts contexts;  // These contexts ended the text when `cursor.written` was `contexts_at`.
  uint32_t contexts_at = 0;

  // The remaining fields are used only after a step's drafts have been sent to the engine.
  CopySearch copy_search;     // It notices when the reply repeats a text's words with other escapes or indentation.
  Contexts counted_contexts;  // These contexts end the first `counted_len` tokens of the request's document.
  size_t counted_len = 0;

  void forget_predictions() {
    votes.clear();
    predictions.clear();
  }
  Rename& rename_of(Token token) { return renames[mix(0, token) % renames.size()]; }
};

}  // namespace agspec
