#pragma once

#include <array>
#include <map>
#include <string>

#include "session.h"

namespace agspec {

enum Corpus : uint32_t { kNoCorpus, kSessionCorpus, kWorkspaceCorpus, kCorpusCount };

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
  struct Settings {
    uint32_t cap;
    double first_scale;
    double rate;
    double break_even;
  };
  static constexpr double kMinScale = 0.01;
  // Clients choose role names, so past this many they all get the unnamed role.
  static constexpr size_t kMaxRoles = 256;

  explicit PaperPolicy(Settings settings);

  // Creates the role on first use. The reference lasts as long as the policy.
  Role& role(const std::string& name);
  std::map<std::string, Role> roles();

  // Overwrites `draft`. `document` is where the session corpus holds the context's end, or kNone.
  // The caller holds the session's step lock.
  void propose(const Session& session, Tokens context, uint32_t document, const Role& role, uint32_t max_len,
               Draft& draft);

  // Learns from a step that verified the first `verified_len` tokens of `draft` and wrote `written`.
  void learn(Role& role, const Draft& draft, uint32_t verified_len, Tokens written, bool finished);

 private:
  uint32_t wanted_len(const Role& role, uint32_t match_len);

  const Settings settings_;
  std::mutex mutex_;  // Guards roles_ and every Role in it.
  std::map<std::string, Role> roles_;
};

}  // namespace agspec
