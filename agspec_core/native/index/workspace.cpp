#include "index/workspace.h"

#include <unordered_map>

namespace agspec {
namespace {

constexpr uint32_t kPieceLead = HashChains::kLengths.back();
constexpr uint32_t kMaxUnlinks = 32;  // One lookup unlinks at most this many entries, and the next lookup goes on.

uint32_t lead_of(const Workspace::Piece& piece) { return std::min(piece.start, kPieceLead); }
size_t bytes_of(const Workspace::File& file) {
  return file.tokens.capacity() * sizeof(Token) + file.pieces.capacity() * sizeof(Workspace::Piece);
}

}  // namespace

Workspace::File Workspace::prepare(Tokens tokens, std::span<const uint32_t> cuts, uint32_t form,
                                   uint32_t replaced) const {
  check_tokens(tokens);
  if (form >= kFormCount) throw std::invalid_argument("unknown form");
  if (!std::ranges::is_sorted(cuts) || (!cuts.empty() && cuts.back() > tokens.size()))
    throw std::invalid_argument("a file's cuts must be in order, and inside it");
  if (replaced != kNone && (replaced >= files_.size() || files_[replaced].pieces.empty()))
    throw std::invalid_argument("there is no such file to replace");

  std::unordered_multimap<uint64_t, uint32_t> indexed;
  if (kind_ != IndexKind::kHashChains)
    cuts = {};
  else if (replaced != kNone)
    for (const Piece& piece : files_[replaced].pieces) indexed.emplace(piece.hash, piece.number);
  File file{{tokens.begin(), tokens.end()}, {}, form};
  for (size_t i = 0; i <= cuts.size(); ++i) {
    Piece piece{0, i ? cuts[i - 1] : 0, i < cuts.size() ? cuts[i] : static_cast<uint32_t>(tokens.size())};
    piece.hash = lead_of(piece);
    for (Token token : tokens.first(piece.end).subspan(piece.start - lead_of(piece)))
      piece.hash = mix(piece.hash, token);
    if (auto same = indexed.find(piece.hash); same != indexed.end()) {
      piece.number = same->second;
      indexed.erase(same);
    }
    file.pieces.push_back(piece);
  }
  return file;
}

uint32_t Workspace::put(File& file, uint32_t replaced) {
  if (replaced == kNone && free_files_.empty()) {
    replaced = static_cast<uint32_t>(files_.size());
    files_.emplace_back();
  } else if (replaced == kNone) {
    replaced = free_files_.back();
    free_files_.pop_back();
  }
  for (const Piece& piece : files_[replaced].pieces) retire(piece, DocumentStatus::kOutdated);
  for (const Piece& piece : file.pieces) {
    if (piece.number == kNone) continue;
    index_->homes[piece.number] = {replaced, piece.start - lead_of(piece), file.rank, DocumentStatus::kCurrent};
    dead_tokens_ -= piece.end - piece.start + lead_of(piece);
  }
  file_bytes_ += bytes_of(file) - bytes_of(files_[replaced]);
  std::swap(files_[replaced], file);
  return replaced;
}

uint32_t Workspace::open_piece(uint32_t number, size_t position) {
  File& file = files_[number];
  Piece& piece = file.pieces[position];
  Tokens lead = last(Tokens(file.tokens).first(piece.start), kPieceLead);
  index_->homes.push_back({number, piece.start - lead_of(piece), file.rank, DocumentStatus::kCurrent});
  piece.number = index_->pieces.open(lead, file.form, piece.end - piece.start);
  return piece.number;
}

void Workspace::set_rank(uint32_t number, uint64_t rank, Members holders, Members editors) {
  File& file = files_.at(number);
  file.rank = rank;
  file.holders = holders;
  file.editors = editors;
  for (const Piece& piece : file.pieces)
    if (piece.number != kNone) index_->homes[piece.number].rank = rank;
}

void Workspace::remove(uint32_t number) {
  File& file = files_.at(number);
  if (file.pieces.empty()) return;
  for (const Piece& piece : file.pieces) retire(piece, DocumentStatus::kDeleted);
  if (kind_ != IndexKind::kHashChains)  // PaperPolicy would still draft from the file's outdated versions.
    for (Home& home : index_->homes)
      if (home.file == number) home.status = DocumentStatus::kDeleted;
  file_bytes_ -= bytes_of(file);
  file = File();
  free_files_.push_back(number);
}

void Workspace::retire(const Piece& piece, DocumentStatus status) {
  if (piece.number == kNone) return;  // Memory ran out before the piece was indexed.
  index_->homes[piece.number].status = status;
  dead_tokens_ += piece.end - piece.start + lead_of(piece);
}

std::unique_ptr<Workspace::Index> Workspace::compacted() const {
  std::unique_ptr<Index> fresh(new Index{LiveCorpus(kind_), {}});
  for (uint32_t piece = 0; piece < index_->homes.size(); ++piece) {
    if (home(piece).status != DocumentStatus::kCurrent) continue;
    const Document& old = pieces().document(piece);
    Tokens tokens = old.tokens;
    fresh->homes.push_back(home(piece));
    fresh->pieces.append(fresh->pieces.open(tokens.first(old.lead), old.form, tokens.size() - old.lead),
                         tokens.subspan(old.lead));
  }
  return fresh;
}

void Workspace::adopt(std::unique_ptr<Index>& index) {
  std::vector<uint32_t> numbers;
  for (uint32_t count = 0; const Home& home : index_->homes) {
    numbers.push_back(count);
    if (home.status == DocumentStatus::kCurrent) ++count;
  }
  for (File& file : files_)
    for (Piece& piece : file.pieces)
      if (piece.number != kNone) piece.number = numbers[piece.number];
  index_.swap(index);
  dead_tokens_ = 0;
}

uint32_t Workspace::latest(uint64_t hash, size_t level) const {
  return dead_tokens_ ? skip_dead(index_->pieces.chains().link_to_latest(hash), level) : pieces().chains().latest(hash);
}

uint32_t Workspace::previous(uint32_t entry, size_t level) const {
  return dead_tokens_ ? skip_dead(index_->pieces.chains().link_from(entry, level), level)
                      : pieces().chains().previous(entry, level);
}

uint32_t Workspace::skip_dead(uint32_t* link, size_t level) const {
  const HashChains& chains = pieces().chains();
  for (uint32_t unlinks = 0; link && *link != kNone && unlinks < kMaxUnlinks; ++unlinks) {
    if (home(chains.at(*link).document).status == DocumentStatus::kCurrent) return *link;
    *link = chains.previous(*link, level);
  }
  return kNone;
}

Occurrence Workspace::at(uint32_t entry) const {
  Occurrence in_piece = pieces().chains().at(entry);
  return {home(in_piece.document).file, home(in_piece.document).offset + in_piece.offset};
}

size_t Workspace::bytes() const {
  return pieces().bytes() + index_->homes.capacity() * sizeof(Home) + files_.capacity() * sizeof(File) + file_bytes_;
}

}  // namespace agspec
