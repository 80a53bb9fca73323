#pragma once

#include <atomic>
#include <mutex>

#include "habits.h"
#include "live_corpus.h"
#include "seen_grams.h"

namespace agspec {

// The live text of one agent run, or of a group of them: the session corpus and the workspace corpus.
//
// The add_* methods are thread-safe. They index in short slices and give way to steps between
// slices, so a draft uses what is indexed so far and never waits for a whole document.
class Session : public std::enable_shared_from_this<Session> {
 public:
  explicit Session(Engine engine)
      : engine_(engine),
        history_(engine),
        workspace_(engine),
        habits_(engine == Engine::kRecent ? std::make_unique<Habits>() : nullptr) {}
  Engine engine() const { return engine_; }

  // Indexes the parts of a prompt that the session corpus lacks. Returns the document that ends as
  // the prompt does, for its output to be appended to.
  uint32_t add_prompt(Tokens prompt);
  void add_tool_output(Tokens tokens, uint32_t form);

  // Adds one form of one version of a file to the workspace, and returns its document.
  uint32_t add_file(Tokens tokens, uint32_t form, uint32_t file, uint32_t version);
  // Gives an indexed document another place in the order, as when an edit is undone.
  void set_version(uint32_t document, uint32_t file, uint32_t version);
  void set_standing(uint32_t document, Standing standing);

  // Each running request holds a copy of this.
  const std::shared_ptr<const int> ticket = std::make_shared<int>();
  size_t request_count() const { return ticket.use_count() - 1; }

  size_t token_count();
  size_t bytes();

  // Everything below needs the lock that this returns.
  std::unique_lock<std::mutex> lock_for_step();
  void append_output(uint32_t document, Tokens tokens) { history_.append(document, tokens); }
  const LiveCorpus& history() const { return history_; }
  const LiveCorpus& workspace() const { return workspace_; }
  // Workspace documents with a lower rank win ties: earlier files, then later versions.
  uint64_t rank(uint32_t document) const { return ranks_[document]; }
  // Only for Engine::kRecent.
  Habits& habits() { return *habits_; }
  const Habits& habits() const { return *habits_; }

 private:
  struct Range {
    size_t start, end;
  };

  std::unique_lock<std::mutex> lock_for_ingest();
  std::vector<Range> new_ranges(Tokens tokens);
  void update_seen();
  uint32_t add_range(Tokens tokens, Range range, uint32_t form);

  const Engine engine_;
  std::mutex mutex_;
  std::atomic<int> waiting_steps_ = 0;
  LiveCorpus history_;             // The session corpus.
  SeenGrams seen_;                 // Of history_.
  std::vector<size_t> seen_lens_;  // By document: how much of it is in seen_.
  LiveCorpus workspace_;
  std::vector<uint64_t> ranks_;  // By workspace document.
  const std::unique_ptr<Habits> habits_;
};

}  // namespace agspec
