#include "index/global_corpus.h"

namespace agspec {

GlobalCorpus::Best GlobalCorpus::search(Tokens context) const {
  // The best match is a neighbour of the context's place in the order, so the binary search visits that match.
  size_t low = 0;
  size_t high = is_abandoned_ ? 0 : order_.size();
  size_t best = 0;
  uint32_t best_len = 0;
  while (low < high && best_len < context.size()) {
    size_t middle = low + (high - low) / 2;
    Tokens text = before(middle);
    uint32_t len = common_suffix(text, context, 0);
    if (len > best_len) {
      best_len = len;
      best = middle;
    }
    if (len < context.size() && (len == text.size() || from_end(text, len) < from_end(context, len)))
      low = middle + 1;
    else
      high = middle;
  }
  return {best, best_len};
}

void GlobalCorpus::nearest(Tokens context, uint32_t count, std::vector<uint32_t>& offsets) const {
  context = last(context, kMaxMatch);
  auto [start, len] = search(context);
  size_t end = start + 1;  // The ranks in [start, end) have been used.
  if (len > 0) {
    offsets.push_back(order_[start]);
    --count;
  }
  while (len > 0 && count > 0) {
    size_t below = run_len(start, -1, context.last(len));
    size_t above = run_len(end - 1, 1, context.last(len));
    size_t samples = std::min<size_t>(below + above, count);
    for (size_t sample = 0; sample < samples; ++sample) {
      size_t index = sample * (below + above) / samples;
      offsets.push_back(order_[index < below ? start - 1 - index : end + index - below]);
    }
    count -= samples;
    start -= below;
    end += above;
    len = std::min(len - 1, std::max(start > 0 ? common_suffix(before(start - 1), context, 0) : 0,
                                     end < order_.size() ? common_suffix(before(end), context, 0) : 0));
  }
}

uint32_t GlobalCorpus::find(Tokens context, uint32_t min_len, std::vector<uint32_t>& offsets) const {
  context = last(context, kMaxMatch);
  if (context.size() < min_len) return 0;
  auto [best, best_len] = search(context);
  if (best_len == 0 || best_len < min_len) return best_len;

  Tokens suffix = context.last(best_len);
  size_t start = best - run_len(best, -1, suffix);
  size_t count = best + run_len(best, 1, suffix) + 1 - start;
  size_t samples = std::min<size_t>(count, kMaxOccurrences);
  for (size_t sample = 0; sample < samples; ++sample) offsets.push_back(order_[start + sample * count / samples]);
  return best_len;
}

// Counts the neighbours on one side of `rank` that also end with `suffix`. Most runs are short, so strides start at 1.
size_t GlobalCorpus::run_len(size_t rank, ptrdiff_t direction, Tokens suffix) const {
  size_t room = direction < 0 ? rank : order_.size() - 1 - rank;
  auto inside = [&](size_t distance) {
    return distance <= room && common_suffix(before(rank + direction * distance), suffix, 0) == suffix.size();
  };
  size_t len = 0;
  size_t stride = 1;
  for (; inside(len + stride); stride *= 2) len += stride;
  while (stride /= 2)
    if (inside(len + stride)) len += stride;
  return len;
}

Tokens GlobalCorpus::continuation(uint32_t offset, uint32_t max_len) const {
  Tokens tokens = first(text_.subspan(std::min<size_t>(offset, text_.size())), max_len);
  return {tokens.begin(), std::ranges::find_if(tokens, [](Token token) { return token >= kTokenLimit; })};
}

}  // namespace agspec
