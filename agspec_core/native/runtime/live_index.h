#pragma once

#include <atomic>
#include <mutex>

#include "index/seen_grams.h"
#include "policy/live_text.h"

namespace agspec {

// The live text of one agent run, or of a group of them: the session corpus and the workspace corpus.
//
// The add_* methods are thread-safe. They index in short slices and give way to steps between
// slices, so a draft uses what is indexed so far and never waits for a whole document.
class LiveIndex : public std::enable_shared_from_this<LiveIndex> {
 public:
  // A large session is freed on a thread of its own, whoever lets go of it last.
  static std::shared_ptr<LiveIndex> create(IndexKind kind);

  // Indexes the parts of a prompt that the session corpus lacks. Returns the document that ends as
  // the prompt does, for its output to be appended to.
  uint32_t add_prompt(Tokens prompt);
  void add_tool_output(Tokens tokens, uint32_t form);

  // Adds one form of one version of a file to the workspace, and returns its document. If it takes the place of the
  // document `replaced`, only those of its pieces that differ are indexed. A piece starts at each of `cuts`.
  uint32_t add_file(Tokens tokens, uint32_t form, uint32_t file, uint32_t version, std::span<const uint32_t> cuts = {},
                    uint32_t replaced = kNone);
  // Gives a document another place in the order. For its editors, it overrules older copies in prompts.
  void set_version(uint32_t document, uint32_t file, uint32_t version, Members holders, Members editors);
  void remove_file(uint32_t document);
  // Frees what replaced and removed files have left in the index. That also happens unasked, once it is a third.
  void compact();

  // Returns a session with this one's workspace, and the latest `token_count` tokens of its session corpus. Running
  // requests go on here, without the workspace.
  std::shared_ptr<LiveIndex> shed(size_t token_count);

  // Each running request holds a copy of this.
  const std::shared_ptr<const int> ticket = std::make_shared<int>();
  size_t request_count() const { return ticket.use_count() - 1; }

  size_t token_count();
  size_t bytes();
  size_t workspace_bytes();

  // `text` needs the lock that this returns, but for its constants.
  std::unique_lock<std::mutex> lock_for_step();
  LiveText& text() { return text_; }

 private:
  struct Range {
    size_t start, end;
  };

  explicit LiveIndex(IndexKind kind) : text_(kind) {}

  std::unique_lock<std::mutex> lock_for_ingest();
  void compact_workspace();
  std::vector<Range> new_ranges(Tokens tokens);
  void update_seen();
  uint32_t add_range(Tokens tokens, Range range, uint32_t form);

  std::mutex workspace_mutex_;  // Held, before mutex_, for a whole change. Its holder may read the workspace's text.
  std::mutex mutex_;
  std::atomic<int> waiting_steps_ = 0;
  LiveText text_;
  SeenGrams seen_;                 // Of the session corpus.
  std::vector<size_t> seen_lens_;  // By document: how much of it is in seen_.
};

}  // namespace agspec
