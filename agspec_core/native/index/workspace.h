#pragma once

#include "index/live_corpus.h"

namespace agspec {

// A session's files. Each is held whole, for drafts to copy from, and indexed in pieces, so that an edit indexes only
// the pieces that it changed. A suffix index has one piece for each version. Not thread-safe.
class Workspace {
 public:
  struct Piece {
    uint64_t hash;  // Of its lead and its tokens.
    uint32_t start, end;
    uint32_t number = kNone;  // In `pieces()`. kNone until it is indexed.
  };
  struct File {
    std::vector<Token> tokens;
    std::vector<Piece> pieces;
    uint32_t form = 0;
    uint64_t rank = 0;    // A lower rank wins ties: earlier files, then later versions.
    Members holders = 1;  // Who has this version.
    Members editors = 0;  // For them, it is known to be newer than any copy in a prompt.
  };
  // Where a piece belongs. Its first token, lead included, is the file's at `offset`.
  struct Home {
    uint32_t file, offset;
    uint64_t rank;
    DocumentStatus status;
  };
  struct Index {
    LiveCorpus pieces;
    std::vector<Home> homes;
  };

  explicit Workspace(IndexKind kind) : kind_(kind), index_(new Index{LiveCorpus(kind), {}}) {}

  // These two only read, so they can run beside drafts.
  // Cuts `tokens` before each of `cuts`, and finds the pieces that are already indexed for the file `replaced`.
  File prepare(Tokens tokens, std::span<const uint32_t> cuts, uint32_t form, uint32_t replaced) const;
  // The current pieces alone, in their order.
  std::unique_ptr<Index> compacted() const;

  // Puts `file` in the place of `replaced`, or in a new one if that is kNone, and leaves the old version in `file`.
  // Returns the place's number. Its new pieces still have to be opened and appended to.
  uint32_t put(File& file, uint32_t replaced);
  uint32_t open_piece(uint32_t file, size_t piece);
  void append(uint32_t piece, Tokens tokens) { index_->pieces.append(piece, tokens); }
  void set_rank(uint32_t file, uint64_t rank, Members holders, Members editors);
  void remove(uint32_t file);
  bool needs_compacting() const { return 2 * dead_tokens_ > index_->pieces.token_count() - dead_tokens_ + kSlack; }
  bool has_dead_text() const { return dead_tokens_ > 0; }
  // Takes what `compacted` made, and leaves the old index in its place.
  void adopt(std::unique_ptr<Index>& index);

  // Only for hash chains. They return current entries alone, and unlink the others on their way.
  uint32_t latest(uint64_t hash, size_t level) const;
  uint32_t previous(uint32_t entry, size_t level) const;
  // The file, and the offset in it.
  Occurrence at(uint32_t entry) const;

  const LiveCorpus& pieces() const { return index_->pieces; }
  const Home& home(uint32_t piece) const { return index_->homes[piece]; }
  const File& file(uint32_t file) const { return files_.at(file); }
  // Empty for a number that is not in use: a request may remember a place in a file that has gone.
  Tokens text(uint32_t file) const { return file < files_.size() ? Tokens(files_[file].tokens) : Tokens(); }
  size_t bytes() const;

 private:
  static constexpr size_t kSlack = 1 << 15;  // Below about a megabyte, dead text is not worth a new index.

  void retire(const Piece& piece, DocumentStatus status);
  uint32_t skip_dead(uint32_t* link, size_t level) const;

  IndexKind kind_;
  std::unique_ptr<Index> index_;
  std::vector<File> files_;
  std::vector<uint32_t> free_files_;
  size_t dead_tokens_ = 0, file_bytes_ = 0;
};

}  // namespace agspec
