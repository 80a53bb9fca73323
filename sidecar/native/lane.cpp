#include "lane.h"

#include <sys/socket.h>

#include <cerrno>
#include <numeric>

namespace agspec {
namespace {

constexpr uint32_t kMaxFrameWords = 1 << 24;
constexpr size_t kWord = sizeof(uint32_t);

// Reads frames with one system call each, as a rule, where a length and then a body would take two.
class FrameReader {
 public:
  explicit FrameReader(int socket) : socket_(socket), words_(16384) {}

  // Returns false once the peer has gone. `frame` is valid until the next call.
  bool read(Column& frame) {
    std::copy(bytes() + used_, bytes() + filled_, bytes());
    filled_ -= used_;
    if (!fill(kWord)) return false;
    uint32_t count = words_[0];
    if (count > kMaxFrameWords) throw std::invalid_argument("a step frame is too long");
    if (words_.size() <= count) words_.resize(count + 1);
    used_ = (size_t{count} + 1) * kWord;
    frame = Column(words_).subspan(1, count);
    return fill(used_);
  }

 private:
  char* bytes() { return reinterpret_cast<char*>(words_.data()); }

  bool fill(size_t size) {
    while (filled_ < size) {
      ssize_t received = recv(socket_, bytes() + filled_, words_.size() * kWord - filled_, 0);
      if (received < 0 && errno == EINTR) continue;
      if (received <= 0) return false;
      filled_ += received;
    }
    return true;
  }

  int socket_;
  std::vector<uint32_t> words_;
  size_t filled_ = 0;  // This many bytes of `words_` have been received.
  size_t used_ = 0;    // This many of the received bytes belong to the last frame returned.
};

bool send_all(int socket, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    ssize_t sent = send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno == EINTR) continue;
    if (sent < 0) return false;
    bytes = bytes.subspan(sent);
  }
  return true;
}

// The positions of the header's words and of the columns must match `encode_step` in agspec_proto/lane.py.
StepInput decode(Column frame) {
  constexpr size_t kHeader = 14;
  constexpr size_t kColumns = 7;
  if (frame.size() < kHeader || frame[1] * kColumns > frame.size() - kHeader)
    throw std::invalid_argument("a step frame is too short for its rows");
  size_t rows = frame[1];
  auto column = [&](size_t index) { return frame.subspan(kHeader + index * rows, rows); };
  Column rest = frame.subspan(kHeader + kColumns * rows);
  Column counts = column(2);
  Tokens tokens = first(rest, std::accumulate(counts.begin(), counts.end(), size_t{0}));
  return {.request_ids = column(0),
          .offsets = column(1),
          .token_counts = counts,
          .verified_lens = column(3),
          .max_draft_lens = column(4),
          .finished = column(5),
          .tokens = tokens,
          .draft_budget = frame[3],
          .timing = {frame[5], frame[6], frame[7], frame[8], frame[9]},
          .late_steps = frame[2],
          .proposal_lens = column(6),
          .proposals = rest.subspan(tokens.size()),
          .drafter_accepted_tokens = frame[4],
          .gain = {frame[10], frame[11], frame[12], frame[13]}};
}

void encode(uint32_t step, const Drafts& drafts, std::vector<uint32_t>& words) {
  words = {0, step, static_cast<uint32_t>(drafts.draft_lens.size()),
           static_cast<uint32_t>(drafts.lost_request_ids.size())};
  for (auto* column : {&drafts.draft_lens, &drafts.match_lens, &drafts.corpora, &drafts.forms, &drafts.lost_request_ids,
                       &drafts.tokens})
    words.insert(words.end(), column->begin(), column->end());
  words[0] = static_cast<uint32_t>(words.size() - 1);
}

}  // namespace

void serve_lane(Batch& batch, int socket) {
  FrameReader reader(socket);
  Drafts drafts;
  std::vector<uint32_t> reply;
  for (Column frame; reader.read(frame);) {
    batch.step(decode(frame), drafts);
    encode(frame[0], drafts, reply);
    if (!send_all(socket, std::as_bytes(std::span(reply)))) return;
    batch.run_deferred();
  }
}

}  // namespace agspec
