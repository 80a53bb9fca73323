#pragma once

#include "index/live_corpus.h"

namespace agspec {

// Holds the files of a session, or of a group of sessions, its members. Each file is kept whole, for drafts to copy
// from, and indexed in pieces, so that an edit indexes only the pieces that it changed. Only the index kind of hash
// chains allows that, and with the other kinds a piece is a whole version of a file. The class is not thread-safe.
class Workspace {
 public:
  struct Piece {
    uint64_t hash;  // The hash covers the piece's tokens and its lead, the few tokens before them.
    uint32_t start, end;
    uint32_t number = kNone;  // This is the piece's document in `pieces()`, or kNone until it is indexed.
  };
  struct File {
    std::vector<Token> tokens;
    std::vector<Piece> pieces;
    uint32_t form = 0;    // The tokens spell the file in this `Form` of engine.proto, such as JSON-escaped.
    uint64_t rank = 0;    // A lower rank wins ties: earlier files, then later versions.
    Members holders = 1;  // This mask has a bit for each member that has this version.
    Members editors = 0;  // For these members, this version is known to be newer than any copy in a prompt.
  };
  // A home places a piece in its file. The piece's first token, lead included, is at `offset` in the file.
  struct Home {
    uint32_t file, offset;
    uint64_t rank;
    DocumentStatus status;  // A piece is current, outdated by an edit, or deleted with its file.
  };
  struct Index {
    LiveCorpus pieces;
    std::vector<Home> homes;
  };

  explicit Workspace(IndexKind kind) : kind_(kind), index_(new Index{LiveCorpus(kind), {}}) {}

  // Cuts `tokens` before each of `cuts`, and finds the pieces that are already indexed for the file `replaced`.
  // `prepare` and `compacted` only read, so they can run beside drafts.
  File prepare(Tokens tokens, std::span<const uint32_t> cuts, uint32_t form, uint32_t replaced) const;
  // Returns a new index of only the current pieces, in their order.
  std::unique_ptr<Index> compacted() const;

  // Puts `file` in the place of `replaced`, or in a new one if that is kNone, and leaves the old version in `file`.
  // Returns the place's number. The caller must still open the file's new pieces and append to them.
  uint32_t put(File& file, uint32_t replaced);
  uint32_t open_piece(uint32_t file, size_t piece);
  void append(uint32_t piece, Tokens tokens) { index_->pieces.append(piece, tokens); }
  void set_rank(uint32_t file, uint64_t rank, Members holders, Members editors);
  void remove(uint32_t file);
  bool needs_compacting() const { return 2 * dead_tokens_ > index_->pieces.token_count() - dead_tokens_ + kSlack; }
  bool has_dead_text() const { return dead_tokens_ > 0; }
  // Installs the result of `compacted`, and leaves the old index in `index`.
  void adopt(std::unique_ptr<Index>& index);

  // These lookups require hash chains, which link the occurrences (entries) of equal n-grams. `level` selects n from
  // HashChains::kLengths. They return only entries in current pieces, and unlink the others on their way.
  uint32_t latest(uint64_t hash, size_t level) const;
  uint32_t previous(uint32_t entry, size_t level) const;
  // Returns an entry's file, and its offset in that file.
  Occurrence at(uint32_t entry) const;

  const LiveCorpus& pieces() const { return index_->pieces; }
  const Home& home(uint32_t piece) const { return index_->homes[piece]; }
  const File& file(uint32_t file) const { return files_.at(file); }
  // The text is empty for a number that is not in use, as a request may remember a place in a removed file.
  Tokens text(uint32_t file) const { return file < files_.size() ? Tokens(files_[file].tokens) : Tokens(); }
  size_t bytes() const;

 private:
  static constexpr size_t kSlack = 1 << 15;  // The slack is in tokens. A little outdated text is not worth a new index.

  void retire(const Piece& piece, DocumentStatus status);
  uint32_t skip_dead(uint32_t* link, size_t level) const;

  IndexKind kind_;
  std::unique_ptr<Index> index_;
  std::vector<File> files_;
  std::vector<uint32_t> free_files_;
  size_t dead_tokens_ = 0;
  size_t file_bytes_ = 0;
};

}  // namespace agspec
