#pragma once

#include <atomic>
#include <mutex>

#include "index/seen_grams.h"
#include "policy/live_text.h"

namespace agspec {

// Owns the text that is private to one agent run, or to a group of runs: the session corpus (prompts, tool outputs and
// replies) and the workspace (opened files). A `form` is a spelling of a text, such as raw or JSON-escaped.
//
// The add_* methods are thread-safe. They index in short slices and give way to engine steps between
// slices, so a draft uses what is indexed so far and never waits for a whole document.
class LiveIndex : public std::enable_shared_from_this<LiveIndex> {
 public:
  // A large index is freed on a thread of its own, whoever lets go of it last.
  static std::shared_ptr<LiveIndex> create(IndexKind kind);

  // Indexes the parts of a prompt that the session corpus lacks. Returns the document that ends as
  // the prompt does, for its output to be appended to.
  uint32_t add_prompt(Tokens prompt);
  void add_tool_output(Tokens tokens, uint32_t form);

  // Adds one form of one version of a file to the workspace, and returns its document. If it takes the place of the
  // document `replaced`, only those of its pieces that differ are indexed. A piece starts at each of `cuts`.
  uint32_t add_file(Tokens tokens, uint32_t form, uint32_t file, uint32_t version, std::span<const uint32_t> cuts = {},
                    uint32_t replaced = kNone);
  // Ranks a document for ties, where the lowest `file` and then the highest `version` wins. `holders` are the group's
  // runs that have this version. For the runs in `editors`, it also overrules older copies in prompts.
  void set_version(uint32_t document, uint32_t file, uint32_t version, Members holders, Members editors);
  void remove_file(uint32_t document);
  // Frees what replaced and removed files have left in the index. Compaction also runs unasked once such text is a
  // third of the index.
  void compact();

  // Returns a new index with this one's workspace, and the latest `token_count` tokens of its session corpus. Running
  // requests go on here, without the workspace.
  std::shared_ptr<LiveIndex> shed(size_t token_count);

  // Each running request holds a copy of the ticket, so its use count gives the number of requests.
  const std::shared_ptr<const int> ticket = std::make_shared<int>();
  size_t request_count() const { return ticket.use_count() - 1; }

  size_t token_count();
  size_t bytes();
  size_t workspace_bytes();

  // Hold this lock while using `text()`, except to read its constants.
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

  // This lock is taken before mutex_ and held for a whole change. Its holder may read the workspace's text.
  std::mutex workspace_mutex_;
  std::mutex mutex_;
  std::atomic<int> waiting_steps_ = 0;
  LiveText text_;
  SeenGrams seen_;                 // These fingerprints cover the session corpus.
  std::vector<size_t> seen_lens_;  // This many tokens of each document are in seen_.
};

}  // namespace agspec
