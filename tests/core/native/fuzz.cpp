// Drives the native code with seeded random input, for the sanitizers: fuzz index|lane|corpus|threads ROUNDS
#include <sys/socket.h>
#include <unistd.h>

#include <cstdio>
#include <numeric>
#include <random>
#include <string>
#include <thread>

#include "lane.h"
#include "policy/adaptive_policy.h"
#include "policy/paper_policy.h"

namespace fuzz {
using namespace agspec;
using Words = std::vector<uint32_t>;

std::atomic<size_t> drafted_tokens;

struct Dice {
  std::mt19937 engine;
  uint32_t below(uint32_t limit) { return engine() % limit; }
  // Mostly small, since that is what passes the checks, and sometimes at a boundary.
  uint32_t word(uint32_t limit) {
    return below(200) ? below(limit) : std::array{kNone, kTokenLimit, kTokenLimit - 1, uint32_t(engine())}[below(4)];
  }
  Words text(uint32_t max_len) {
    Words words(below(max_len + 1));
    uint32_t alphabet = 2 + below(below(2) ? 4 : 5000);
    for (uint32_t& token : words) token = below(alphabet);
    if (!words.empty() && below(30) == 0) words[below(words.size())] = word(2) | kTokenLimit;
    return words;
  }
};

// Only this exception is a refusal. Any other ends the run.
template <class Action>
void attempt(Action action) {
  try {
    action();
  } catch (const std::invalid_argument&) {
  }
}

struct Rig {
  IndexKind kind;
  std::shared_ptr<Policy> policy;
  std::vector<std::shared_ptr<LiveIndex>> indexes;

  Rig(Dice& dice, std::shared_ptr<const GlobalCorpus> global) : kind(IndexKind(dice.below(3))) {
    std::vector<float> weights(VoteModel::kWeightCount, 0.05f);
    if (kind == IndexKind::kHashChains)
      policy = std::make_shared<AdaptivePolicy>(global, 64, Pricing{0.01, true},
                                                VoteModel(weights, VoteModel::Learning::kServing));
    else
      policy =
          std::make_shared<PaperPolicy>(PaperPolicy::Settings{64, 2, 0.02, 0.1, 1, 1, kMaxMatch, true, true}, global);
    if (auto* adaptive = dynamic_cast<AdaptivePolicy*>(policy.get()); adaptive && dice.below(2))
      adaptive->share(1 << 16);
    for (int i = 0; i < 2; ++i) indexes.push_back(LiveIndex::create(kind));
  }

  void ingest(Dice& dice, bool may_shed = false) {
    auto held = indexes[dice.below(2)];
    LiveIndex& index = *held;
    Words file;
    attempt([&] { index.add_tool_output(dice.text(300), dice.word(kFormCount)); });
    for (uint32_t document = kNone, edits = 0; edits < 3; ++edits)
      attempt([&] {
        if (file.empty() || edits == 0) file = dice.text(dice.below(20) ? 600 : 12'000);
        if (!file.empty()) file[dice.below(file.size())] = dice.below(9);
        Words cuts;
        for (uint32_t cut = 50; cut < file.size(); cut += 150) cuts.push_back(dice.below(500) ? cut : dice.word(9));
        document = index.add_file(file, dice.word(kFormCount), dice.word(4), dice.word(4), cuts, document);
        index.set_version(document, 0, 0, dice.below(4), dice.below(4));
        if (dice.below(4) == 0) index.remove_file(std::exchange(document, kNone));
      });
    if (dice.below(3) == 0) index.compact();
    if (may_shed && dice.below(4) == 0) indexes[0] = index.shed(dice.below(900));
    index.bytes();
    policy->roles();
    policy->step_counts();
  }

  void decode(Dice& dice, Batch& batch, int steps) {
    std::array<uint32_t, 4> offsets{};
    Drafts drafts;
    for (int number = 0; number < steps; ++number) {
      if (uint32_t id = dice.below(8); id < 4)
        attempt([&] { batch.start(id, indexes[dice.below(2)], "r", dice.text(400)), offsets[id] = 0; });
      Words ids, starts, counts, verified, limits, finished, tokens;
      for (uint32_t id = 0; id < 4; ++id) {
        Words written = dice.text(6);
        ids.push_back(dice.below(50) ? id : dice.word(4));
        starts.push_back(offsets[id]);
        counts.push_back(written.size());
        verified.push_back(dice.word(9));
        limits.push_back(dice.word(70));
        finished.push_back(dice.below(20) == 0);
        tokens.insert(tokens.end(), written.begin(), written.end());
        offsets[id] += written.size();
      }
      Timing timing{dice.word(50000), dice.word(5), dice.word(5), dice.word(99), dice.word(9999)};
      uint32_t budget = dice.word(40);
      Words proposal_lens, proposals;
      for (uint32_t id = 0; id < 4 && number % 2; ++id) {
        Words proposal = dice.text(5);
        proposal_lens.push_back(proposal.size());
        proposals.insert(proposals.end(), proposal.begin(), proposal.end());
      }
      attempt([&] {
        batch.step(
            {ids, starts, counts, verified, limits, finished, tokens, budget, timing, 0, proposal_lens, proposals},
            drafts);
        for (size_t row = 0; row < ids.size(); ++row)
          if (drafts.draft_lens.at(row) > limits[row]) throw std::logic_error("a draft is too long");
        if (kind == IndexKind::kHashChains && budget && drafts.tokens.size() > budget)
          throw std::logic_error("over budget");
        if (!std::isfinite(batch.usual_price())) throw std::logic_error("the price is not a number");
        drafted_tokens += drafts.tokens.size();
        if (number % 3) batch.run_deferred();
      });
    }
  }
};

void index(Dice& dice, std::shared_ptr<const GlobalCorpus> global = nullptr) {
  Rig rig(dice, global);
  Batch batch(rig.policy);
  for (int i = 0; i < 3; ++i) {
    rig.ingest(dice, true);
    rig.decode(dice, batch, 20);
  }
}

// What a damaged file would map: any text, and any offsets in any order.
void corpus(Dice& dice) {
  Words text = dice.text(500), order(dice.below(500));
  for (uint32_t& token : text) token = dice.below(20) ? token : kNone;
  for (uint32_t& offset : order) offset = dice.word(text.size() + 3);
  index(dice, std::make_shared<GlobalCorpus>(text, order));
}

void lane(Dice& dice) {
  Rig rig(dice, nullptr);
  Batch batch(rig.policy);
  batch.start(0, rig.indexes[0], "", Words{0, 1, 0, 1, 0, 1});
  Words stream;
  for (uint32_t offset = 0; offset < 10; ++offset) {
    uint32_t proposed = offset % 3;
    Words header = {offset, 1, 0, 0, 90, 1, 900, 1, 1, 1, 9, 0, 0, 0}, frame = {0};
    Words row = {0, offset, 1, 0, 9, 0, proposed}, tokens = {offset % 2}, proposal(proposed, 1);
    for (const Words& part : {header, row, tokens, proposal}) frame.insert(frame.end(), part.begin(), part.end());
    frame[0] = frame.size() - 1;
    if (dice.below(5) == 0) frame[dice.below(frame.size())] = dice.below(3) ? dice.below(20) : dice.engine();
    stream.insert(stream.end(), frame.begin(), frame.end());
  }
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends)) throw std::runtime_error("no socket");
  std::thread sidecar([&] {
    attempt([&] { serve_lane(batch, ends[1]); });
    shutdown(ends[1], SHUT_RDWR);
  });
  auto bytes = std::as_bytes(std::span(stream)).first(stream.size() * 4 - dice.below(9));
  for (size_t size; !bytes.empty(); bytes = bytes.subspan(size))
    send(ends[0], bytes.data(), size = std::min<size_t>(bytes.size(), 1 + dice.below(90)), MSG_NOSIGNAL);
  shutdown(ends[0], SHUT_WR);
  for (uint32_t size; recv(ends[0], &size, sizeof size, MSG_WAITALL) > 0;) {
    Words answer(size);
    recv(ends[0], answer.data(), size * sizeof size, MSG_WAITALL);
    for (uint32_t row = 0; row < answer.at(1); ++row) drafted_tokens += answer.at(3 + row);
  }
  sidecar.join();
  close(ends[0]);
  close(ends[1]);
}

// Two engines and two adapters at once, on the same sessions and policy.
void threads(Dice& dice) {
  Rig rig(dice, nullptr);
  Batch shared(rig.policy), other(rig.policy);
  std::vector<std::jthread> workers;
  for (int number = 0; number < 5; ++number)
    workers.emplace_back([&, number, own = Dice{std::mt19937(dice.engine())}]() mutable {
      for (int i = 0; i < 4; ++i) number < 2 ? rig.ingest(own) : rig.decode(own, number < 4 ? shared : other, 5);
      shared.run_deferred();
    });
  // A step that is large enough to be spread over threads, with several requests in some sessions.
  Words ids(24), zeros(24), ones(24, 1), limits(24, 8);
  std::iota(ids.begin(), ids.end(), 0);
  Batch large(rig.policy);
  for (uint32_t id : ids)
    large.start(id, id < 8 ? rig.indexes[id % 2] : LiveIndex::create(rig.kind), "r", Words{0, 1, 0, 1, 0});
  Drafts drafts;
  for (uint32_t offset = 0; offset < 5; ++offset)
    large.step({ids, Words(24, offset), ones, ones, limits, zeros, Words(24, (offset + 1) % 2), 0, {}}, drafts);
}

}  // namespace fuzz

int main(int, char** arguments) {
  std::string target = arguments[1];
  for (int seed = 0; seed < std::stoi(arguments[2]); ++seed) {
    fuzz::Dice dice{std::mt19937(seed)};
    if (target == "index") fuzz::index(dice);
    if (target == "corpus") fuzz::corpus(dice);
    if (target == "lane") fuzz::lane(dice);
    if (target == "threads") fuzz::threads(dice);
  }
  std::printf("%zu\n", fuzz::drafted_tokens.load());
}
