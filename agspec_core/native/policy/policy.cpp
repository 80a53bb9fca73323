#include "policy/policy.h"

namespace agspec {

Role& Policy::role(const std::string& name) {
  std::lock_guard lock(mutex_);
  std::string key = roles_.size() < kMaxRoles || roles_.contains(name) ? name : "";
  return roles_.try_emplace(key, Role{cap_of(key), first_scale_}).first->second;
}

void Policy::set_caps(uint32_t shared_cap, std::map<std::string, uint32_t> caps) {
  std::lock_guard lock(mutex_);
  shared_cap_ = shared_cap;
  caps_ = std::move(caps);
  for (auto& [name, role] : roles_) role.cap = cap_of(name);
}

void Policy::set_scale(const std::string& name, double scale) {
  Role& named = role(name);
  std::lock_guard lock(mutex_);
  named.scale = std::max(kMinScale, scale);
}

uint32_t Policy::cap_of(const std::string& name) const {
  auto entry = caps_.find(name);
  return std::clamp(entry == caps_.end() ? shared_cap_ : entry->second, 1u, max_cap_);
}

std::map<std::string, Role> Policy::roles() {
  std::lock_guard lock(mutex_);
  return roles_;
}

void Policy::count_step(std::chrono::duration<double> time, uint32_t late_steps, uint32_t drafter_accepted, Gain gain) {
  size_t bucket = 0;
  while (bucket + 1 < step_counts_.by_time.size() && time.count() > StepCounts::kFirstBoundSeconds * (1 << bucket))
    ++bucket;
  std::lock_guard lock(mutex_);
  step_counts_.by_time[bucket] += 1;
  step_counts_.seconds += time.count();
  step_counts_.comparisons += gain.micros > 0;
  step_counts_.decode_seconds += gain.micros / 1e6;
  step_counts_.saved_seconds += (double(gain.micros_alone) - gain.micros) / 1e6;
  step_counts_.saved_variance += (gain.error_micros / 1e6) * (gain.error_micros / 1e6);
  step_counts_.doubt_seconds += gain.doubt_micros / 1e6;
  step_counts_.late += late_steps;
  step_counts_.drafter_accepted += drafter_accepted;
}

StepCounts Policy::step_counts() {
  std::lock_guard lock(mutex_);
  return step_counts_;
}

uint32_t Policy::observe(LiveText& live_text, Role& role, const Draft& draft, uint32_t verified_len, Tokens written,
                         bool finished) {
  Tokens verified = first(draft.tokens, verified_len);
  uint32_t accepted = common_prefix(verified, written);
  // Tokens that a model drafter also proposed are not credited to AgSpec.
  auto ours = [&](size_t len) { return len - std::min<size_t>(len, draft.proposed_len); };
  learn(live_text, role, draft, {written, static_cast<uint32_t>(verified.size()), accepted, finished});

  std::lock_guard lock(mutex_);
  Tally& tally = ours(verified.size()) ? role.tallies[draft.corpus][draft.form] : role.tallies[kNoCorpus][0];
  tally.steps += 1;
  tally.drafted += ours(verified.size());
  tally.accepted += ours(accepted);
  step_counts_.request_steps += 1;
  step_counts_.accepted += ours(accepted);
  return ours(accepted);
}

}  // namespace agspec
