#pragma once

#include <array>
#include <map>
#include <string>

#include "global_corpus.h"
#include "session.h"

namespace agspec {

enum Corpus : uint32_t { kNoCorpus, kSessionCorpus, kWorkspaceCorpus, kGlobalCorpus, kCorpusCount };

struct Draft {
  std::vector<Token> tokens;
  uint32_t match_len = 0;
  uint32_t wanted_len = 0;  // What the length rule gave, before a document's end or a limit cut it.
  Corpus corpus = kNoCorpus;
  uint32_t form = 0;
};

struct Tally {
  uint64_t steps = 0;
  uint64_t drafted = 0;  // Only tokens that the engine verified.
  uint64_t accepted = 0;
};

// What sessions share. It holds no text.
struct Role {
  uint32_t cap;
  double scale;
  std::array<Tally, kCorpusCount> tallies = {};
};

// The published selection and length rules. Thread-safe.
class PaperPolicy {
 public:
  // The fields of PaperSettings in paper.py, which documents them.
  struct Settings {
    uint32_t cap;
    double first_scale;
    double rate;
    double break_even;
    uint32_t margin;
    uint32_t min_match;
    uint32_t max_match;
    bool use_session;
    bool vote;
  };
  static constexpr double kMinScale = 0.01;
  // Clients choose role names, so past this many they all get the unnamed role.
  static constexpr size_t kMaxRoles = 256;

  // `global` may be null.
  PaperPolicy(Settings settings, std::shared_ptr<const GlobalCorpus> global);

  // Creates the role on first use. The reference lasts as long as the policy.
  Role& role(const std::string& name);
  std::map<std::string, Role> roles();
  // Roles that `caps` does not name get `shared_cap`. No cap exceeds that of the settings.
  void set_caps(uint32_t shared_cap, std::map<std::string, uint32_t> caps);
  void set_scale(const std::string& name, double scale);

  // Overwrites `draft`. `document` is where the session corpus holds the context's end, or kNone.
  // The caller holds the session's step lock.
  void propose(const Session& session, Tokens context, uint32_t document, const Role& role, uint32_t max_len,
               Draft& draft);

  // Learns from a step that verified the first `verified_len` tokens of `draft` and wrote `written`.
  void learn(Role& role, const Draft& draft, uint32_t verified_len, Tokens written, bool finished);

 private:
  uint32_t cap_of(const std::string& name) const;
  uint32_t wanted_len(const Role& role, uint32_t match_len);

  const Settings settings_;
  const std::shared_ptr<const GlobalCorpus> global_;
  std::mutex mutex_;  // Guards the fields below, and every Role.
  std::map<std::string, Role> roles_;
  uint32_t shared_cap_;
  std::map<std::string, uint32_t> caps_;
};

}  // namespace agspec
