#pragma once

#include "index/global_corpus.h"
#include "index/shared_corpus.h"
#include "policy/policy.h"
#include "policy/token_traits.h"

namespace agspec {

// A source is the kind of text that a voter is in. kFileForm is a file spelled as in a diff or a JSON string, and
// kRespelled is text rewritten with the escapes or indentation in which a reply was copying it.
enum Source : uint8_t {
  kPrompt,
  kEarlierOutput,
  kThisOutput,
  kRespelled,
  kFile,
  kFileForm,
  kGlobal,
  kShared,
  kSourceCount
};

// A route says how a voter was found. Values below kSampled are its rank among recent occurrences, on a log scale.
enum Route : uint8_t { kSampled = 6, kNominated, kResumed, kResumedLater, kVariant, kLaterVariant };

// Names a position in a corpus. The global corpus counts as one document.
struct Place {
  Corpus corpus = kNoCorpus;
  uint32_t document = 0;
  uint32_t offset = 0;
  bool operator==(const Place&) const = default;
};

// A voter is an occurrence of the context's end, and votes for the token that followed there.
struct Voter {
  Tokens text;  // The voter's whole document is valid while the session's lock is held.
  Place place;
  uint32_t form;         // The text is indexed in this spelling, a `Form` of engine.proto.
  uint32_t reply_start;  // The model's reply starts here in `text`. Text without a reply has kNone.
  uint32_t age;          // This many tokens have been indexed since the occurrence.
  uint32_t match_len;    // The length is zero only for a nominated place or a variant.
  uint32_t agreement;    // Bit k says whether the token k back equals the context's, even beyond a mismatch.
  uint8_t route;
  Source source;
  bool is_edited;   // The voter is in a file version that is known to be newer than any copy in a prompt.
  bool is_foreign;  // The voter is in a file, or a version of one, that only other sessions of the group have.

  Token next() const { return text[place.offset]; }
};

// Collects the occurrences that vote on the next token.
class Voters {
 public:
  static constexpr size_t kMax = 104;

  Voters(const LiveText& live_text, const GlobalCorpus* global, const SharedCorpus* shared, uint32_t own_document,
         Members member, std::vector<Voter>& storage)
      : live_text_(live_text),
        global_(global),
        shared_(shared),
        own_document_(own_document),
        member_(member),
        voters_(storage) {
    voters_.clear();
  }

  // Adds recent occurrences of the context's end.
  void gather(Tokens context);
  // Adds recent occurrences of other spellings of the last token, unless there is a longer match.
  void gather_variants(Tokens context, const TokenTraits& traits);
  // Adds a place even if it disagrees with the last token. An empty place adds nothing.
  void nominate(Place place, Tokens context) { add({place, 0, kNominated}, context, 0); }
  // Adds the next few occurrences of the last token after the place where a copy broke off.
  void resume(Place left, Tokens context);
  // Drops the voters in prompts and tool outputs that quote an edited file as it was before, and those in other
  // sessions' versions of a file that this session has. A respelled text also overrules its source.
  void drop_outdated();
  // Keeps the voters for `token`, moved on by one.
  void advance(Token token);

  std::span<const Voter> all() const { return voters_; }

 private:
  struct Found {
    Place place;
    uint32_t age;
    uint8_t route;
  };

  template <class Chains>
  void walk(Corpus corpus, const Chains& chains, const HashChains::Hashes& hashes, std::vector<Found>& found) const;
  void walk_shared(const HashChains::Hashes& hashes, std::vector<Found>& found) const;
  void add(const Found& found, Tokens context, uint32_t min_len);
  Tokens text_at(Place place) const;

  const LiveText& live_text_;
  const GlobalCorpus* global_;
  const SharedCorpus* shared_;
  uint32_t own_document_;
  Members member_;
  std::vector<Voter>& voters_;
};

}  // namespace agspec
