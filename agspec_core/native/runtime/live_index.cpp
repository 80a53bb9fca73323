#include "runtime/live_index.h"

#include <thread>

#include "index/discard.h"

namespace agspec {
namespace {

constexpr size_t kIndexSlice = 128;  // One hold of the lock indexes this many tokens, in some tens of microseconds.
constexpr size_t kScanSlice = 2048;  // One hold of the lock fingerprints this many tokens.
// Known text shorter than this is indexed again with the new text before it: cutting a document
// there would end drafts early and save little.
constexpr size_t kMinSkip = 256;

uint64_t rank_of(uint32_t file, uint32_t version) { return uint64_t{file} << 32 | ~version; }

}  // namespace

std::shared_ptr<LiveIndex> LiveIndex::create(IndexKind kind) {
  return {new LiveIndex(kind), [](LiveIndex* index) {
            size_t bytes = index->bytes();
            discard(std::unique_ptr<LiveIndex>(index), bytes);
          }};
}

std::unique_lock<std::mutex> LiveIndex::lock_for_step() {
  ++waiting_steps_;
  std::unique_lock lock(mutex_);
  --waiting_steps_;
  return lock;
}

// A plain mutex would let a busy ingest thread win it back before a woken step runs.
std::unique_lock<std::mutex> LiveIndex::lock_for_ingest() {
  while (waiting_steps_ > 0) std::this_thread::yield();
  return std::unique_lock(mutex_);
}

uint32_t LiveIndex::add_prompt(Tokens prompt) {
  std::vector<Range> ranges = new_ranges(prompt);
  if (ranges.empty() || ranges.back().end < prompt.size()) ranges.push_back({prompt.size(), prompt.size()});
  uint32_t document = kNone;
  for (Range range : ranges) document = add_range(prompt, range, 0);
  auto lock = lock_for_ingest();
  text_.session_corpus.start_output(document);
  return document;
}

void LiveIndex::add_tool_output(Tokens tokens, uint32_t form) {
  for (Range range : new_ranges(tokens)) add_range(tokens, range, form);
}

// A token is new if the n-gram of SeenGrams::kLength tokens that ends with it is. Once each range is indexed with the
// tokens just before it, every n-gram of `tokens` is known, so sending them again adds nothing.
std::vector<LiveIndex::Range> LiveIndex::new_ranges(Tokens tokens) {
  check_tokens(tokens);
  if (tokens.size() < SeenGrams::kLength) return {{0, tokens.size()}};
  update_seen();
  std::vector<Range> ranges;
  for (size_t from = 0; from < tokens.size(); from += kScanSlice) {
    auto lock = lock_for_ingest();
    seen_.each_unseen(first(tokens, from + kScanSlice), from, [&](size_t index) {
      if (ranges.empty() || index - ranges.back().end >= kMinSkip)
        ranges.push_back({index < SeenGrams::kLength ? 0 : index, 0});
      ranges.back().end = index + 1;
    });
  }
  if (!ranges.empty() && tokens.size() - ranges.back().end < kMinSkip) ranges.back().end = tokens.size();
  return ranges;
}

uint32_t LiveIndex::add_range(Tokens tokens, Range range, uint32_t form) {
  uint32_t document;
  {
    auto lock = lock_for_ingest();
    document =
        text_.session_corpus.open(last(tokens.first(range.start), SeenGrams::kLength), form, range.end - range.start);
  }
  for (size_t from = range.start; from < range.end; from += kIndexSlice) {
    auto lock = lock_for_ingest();
    text_.session_corpus.append(document, tokens.subspan(from, std::min(kIndexSlice, range.end - from)));
  }
  return document;
}

// Fingerprints the text added since the last call. Steps leave that to the next prompt, which is off the engine's loop.
void LiveIndex::update_seen() {
  for (uint32_t document = 0;;) {
    auto lock = lock_for_ingest();
    seen_lens_.resize(text_.session_corpus.document_count());
    while (document < seen_lens_.size() &&
           seen_lens_[document] == text_.session_corpus.document(document).tokens.size())
      ++document;
    if (document == seen_lens_.size()) return;
    Tokens tokens = first(text_.session_corpus.document(document).tokens, seen_lens_[document] + kScanSlice);
    seen_.add(tokens, seen_lens_[document]);
    seen_lens_[document] = tokens.size();
  }
}

uint32_t LiveIndex::add_file(Tokens tokens, uint32_t form, uint32_t file, uint32_t version,
                             std::span<const uint32_t> cuts, uint32_t replaced) {
  std::lock_guard changing(workspace_mutex_);
  Workspace& workspace = text_.workspace;
  Workspace::File prepared = workspace.prepare(tokens, cuts, form, replaced);
  prepared.rank = rank_of(file, version);
  auto lock = lock_for_ingest();
  uint32_t document = workspace.put(prepared, replaced);
  lock.unlock();
  const auto& pieces = workspace.file(document).pieces;
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (pieces[i].number != kNone) continue;
    lock = lock_for_ingest();
    uint32_t piece = workspace.open_piece(document, i);
    lock.unlock();
    for (size_t from = pieces[i].start; from < pieces[i].end; from += kIndexSlice) {
      auto slice_lock = lock_for_ingest();
      workspace.append(piece, first(tokens.first(pieces[i].end).subspan(from), kIndexSlice));
    }
  }
  if (text_.workspace.needs_compacting()) compact_workspace();
  return document;
}

void LiveIndex::set_version(uint32_t document, uint32_t file, uint32_t version, Members holders, Members editors) {
  std::lock_guard changing(workspace_mutex_);
  auto lock = lock_for_ingest();
  text_.workspace.set_rank(document, rank_of(file, version), holders, editors);
}

void LiveIndex::remove_file(uint32_t document) {
  std::lock_guard changing(workspace_mutex_);
  {
    auto lock = lock_for_ingest();
    text_.workspace.remove(document);
  }
  if (text_.workspace.needs_compacting()) compact_workspace();
}

// The new index is built, and the old one freed, while steps go on.
void LiveIndex::compact_workspace() {
  auto index = text_.workspace.compacted();
  auto lock = lock_for_ingest();
  text_.workspace.adopt(index);
}

void LiveIndex::compact() {
  std::lock_guard changing(workspace_mutex_);
  if (text_.workspace.has_dead_text()) compact_workspace();
}

std::shared_ptr<LiveIndex> LiveIndex::shed(size_t token_count) {
  std::shared_ptr<LiveIndex> successor = create(text_.index_kind);
  std::lock_guard changing(workspace_mutex_);
  auto lock = lock_for_ingest();
  size_t end = text_.session_corpus.document_count();
  size_t start = end;
  size_t kept = 0;
  while (start > 0 && kept < token_count) {
    --start;
    kept += text_.session_corpus.document(start).tokens.size();
  }
  size_t skip = kept - std::min(kept, token_count);  // The first document loses this many tokens.
  successor->text_.id = text_.id;
  successor->text_.salt_hash = text_.salt_hash.load();
  if (text_.token_stats) *successor->text_.token_stats = *text_.token_stats;
  lock.unlock();

  LiveCorpus& session_corpus = successor->text_.session_corpus;
  for (; start < end; ++start) {
    lock = lock_for_ingest();
    Document old = text_.session_corpus.document(start);
    lock.unlock();
    Tokens tokens = old.tokens;
    size_t body = std::max<size_t>(old.lead, skip);
    size_t output = std::clamp<size_t>(old.output_start, body, tokens.size());
    uint32_t document = session_corpus.open(tokens.first(body).subspan(skip), old.form, tokens.size() - body);
    session_corpus.append(document, tokens.first(output).subspan(body));
    if (old.output_start != kNone) session_corpus.start_output(document);
    session_corpus.append(document, tokens.subspan(output));
    skip = 0;
  }
  lock = lock_for_ingest();
  std::swap(successor->text_.workspace, text_.workspace);
  return successor;
}

size_t LiveIndex::token_count() {
  auto lock = lock_for_ingest();
  return text_.session_corpus.token_count() + text_.workspace.pieces().token_count();
}

size_t LiveIndex::bytes() {
  auto lock = lock_for_ingest();
  return text_.session_corpus.bytes() + seen_.bytes() + text_.workspace.bytes() +
         (text_.token_stats ? sizeof(TokenStats) + text_.token_stats->counts.bytes() : 0);
}

size_t LiveIndex::workspace_bytes() {
  auto lock = lock_for_ingest();
  return text_.workspace.bytes();
}

}  // namespace agspec
