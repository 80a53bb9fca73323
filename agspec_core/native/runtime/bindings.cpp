// This is Python's view of the core, from which `make stubs` writes agspec_core/_native.pyi. The contracts are in
// the headers. Every call that can take long or wait for a lock releases the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "index/mapping_guard.h"
#include "policy/adaptive_policy.h"
#include "policy/paper_policy.h"
#include "runtime/batch.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace agspec;

// Accepts any buffer of 32-bit words as Tokens, without a copy.
template <>
struct nb::detail::type_caster<Tokens> {
  using Array = nb::ndarray<const Token, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
  NB_TYPE_CASTER(Tokens, const_name("array.array[int] | numpy.typing.NDArray[numpy.uint32]"))

  template <class Flags>
  bool from_python(handle source, Flags flags, cleanup_list* cleanup) noexcept {
    if (!array.from_python(source, flags, cleanup)) return false;
    value = {array.value.data(), array.value.size()};
    return true;
  }
  make_caster<Array> array;
};

namespace {

using Ints = const std::vector<uint32_t>&;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
// Python passes a Gain and a Timing as tuples, in the order of the structs' fields.
using GainFields = std::array<uint32_t, 4>;
using TimingFields = std::array<uint32_t, 5>;

Timing timing_of(const TimingFields& fields) { return {fields[0], fields[1], fields[2], fields[3], fields[4]}; }

void bind_index(nb::module_& module) {
  nb::enum_<IndexKind>(module, "IndexKind")
      .value("sam", IndexKind::kSuffixAutomaton)
      .value("suffix", IndexKind::kSuffixTree)
      .value("hash_chains", IndexKind::kHashChains);

  // A factory builds each LiveIndex, so that C++ owns it. A request that drops the last reference to an object that
  // Python owns would take the GIL in the middle of a step.
  nb::class_<LiveIndex>(module, "LiveIndex")
      .def(nb::new_(&LiveIndex::create), "kind"_a = IndexKind::kSuffixAutomaton)
      .def("add_tool_output", &LiveIndex::add_tool_output, "tokens"_a, "form"_a, WithoutGil())
      .def(
          "add_file",
          [](LiveIndex& self, Tokens tokens, uint32_t form, uint32_t file, uint32_t version, Ints cuts,
             std::optional<uint32_t> replaced) {
            return self.add_file(tokens, form, file, version, cuts, replaced.value_or(kNone));
          },
          "tokens"_a, "form"_a, "file"_a, "version"_a, "cuts"_a = std::vector<uint32_t>{}, "replaced"_a = nb::none(),
          WithoutGil())
      .def("set_version", &LiveIndex::set_version, "document"_a, "file"_a, "version"_a, "holders"_a, "editors"_a,
           WithoutGil())
      .def_prop_rw(
          "salt_hash", [](LiveIndex& self) { return self.text().salt_hash.load(); },
          [](LiveIndex& self, uint64_t salt_hash) { self.text().salt_hash = salt_hash; })
      .def_prop_ro("id", [](LiveIndex& self) { return self.text().id; })
      .def_prop_rw(
          "has_respelled", [](LiveIndex& self) { return self.text().has_respelled.load(); },
          [](LiveIndex& self, bool value) { self.text().has_respelled = value; })
      .def("remove_file", &LiveIndex::remove_file, "document"_a, WithoutGil())
      .def("compact", &LiveIndex::compact, WithoutGil())
      .def("shed", &LiveIndex::shed, "token_count"_a, WithoutGil())
      .def("workspace_bytes", &LiveIndex::workspace_bytes, WithoutGil())
      .def("request_count", &LiveIndex::request_count)
      .def("token_count", &LiveIndex::token_count, WithoutGil())
      .def("memory_bytes", &LiveIndex::bytes, WithoutGil());
}

void bind_policy(nb::module_& module) {
  nb::class_<Draft>(module, "Draft")
      .def_ro("tokens", &Draft::tokens)
      .def_ro("match_len", &Draft::match_len)
      .def_prop_ro("corpus", [](const Draft& self) { return uint32_t{self.corpus}; })
      .def_ro("form", &Draft::form);
  // C++ owns each Usage too, so that a step can release one without the GIL.
  nb::class_<Usage>(module, "Usage")
      .def(nb::new_([] { return std::make_shared<Usage>(); }))
      .def_prop_ro("output_tokens", [](const Usage& self) { return self.output_tokens.load(); })
      .def_prop_ro("accepted_tokens", [](const Usage& self) { return self.accepted_tokens.load(); });

  nb::class_<Tally>(module, "Tally")
      .def_ro("steps", &Tally::steps)
      .def_ro("drafted", &Tally::drafted)
      .def_ro("accepted", &Tally::accepted);
  nb::class_<StepCounts>(module, "StepCounts")
      .def_ro("by_time", &StepCounts::by_time)
      .def_ro("seconds", &StepCounts::seconds)
      .def_ro("comparisons", &StepCounts::comparisons)
      .def_ro("decode_seconds", &StepCounts::decode_seconds)
      .def_ro("saved_seconds", &StepCounts::saved_seconds)
      .def_ro("saved_variance", &StepCounts::saved_variance)
      .def_ro("doubt_seconds", &StepCounts::doubt_seconds)
      .def_ro("request_steps", &StepCounts::request_steps)
      .def_ro("accepted", &StepCounts::accepted)
      .def_ro("late", &StepCounts::late)
      .def_ro("drafter_accepted", &StepCounts::drafter_accepted);
  nb::class_<Role>(module, "Role")
      .def_ro("cap", &Role::cap)
      .def_ro("scale", &Role::scale)
      .def_ro("tallies", &Role::tallies, nb::rv_policy::copy);

  nb::class_<GlobalCorpus>(module, "GlobalCorpus")
      .def(nb::init<Tokens, Tokens>(), "text"_a.noconvert(), "order"_a.noconvert(), nb::keep_alive<1, 2>(),
           nb::keep_alive<1, 3>())
      .def("abandon", &GlobalCorpus::abandon);
  nb::class_<MappingGuard>(module, "MappingGuard")
      .def(
          "__init__", [](MappingGuard* self, Tokens words) { new (self) MappingGuard(std::as_bytes(words)); },
          "mapping"_a.noconvert(), nb::keep_alive<1, 2>());

  nb::class_<Policy>(module, "Policy")
      .def("set_caps", &Policy::set_caps, "shared_cap"_a, "caps"_a, WithoutGil())
      .def("set_scale", &Policy::set_scale, "role"_a, "scale"_a, WithoutGil())
      .def_prop_rw(
          "enabled", [](Policy& self) { return self.enabled.load(); }, [](Policy& self, bool on) { self.enabled = on; })
      .def("step_counts", &Policy::step_counts, WithoutGil())
      .def("roles", &Policy::roles, WithoutGil())
      .def("propose", &draft_once, "index"_a, "context"_a, "role"_a, "member"_a = 1, WithoutGil());

  nb::class_<PaperPolicy, Policy>(module, "PaperPolicy")
      .def(nb::new_([](std::shared_ptr<const GlobalCorpus> global, uint32_t cap, double first_scale, double rate,
                       double break_even, uint32_t margin, uint32_t min_match, uint32_t max_match, bool use_session,
                       bool vote) {
             PaperPolicy::Settings settings{cap,       first_scale, rate,        break_even, margin,
                                            min_match, max_match,   use_session, vote};
             return std::make_shared<PaperPolicy>(settings, std::move(global));
           }),
           "corpus"_a.none(), "cap"_a, "first_scale"_a, "rate"_a, "break_even"_a, "margin"_a, "min_match"_a,
           "max_match"_a, "use_session"_a, "vote"_a);

  nb::enum_<VoteModel::Learning>(module, "Learning")
      .value("none", VoteModel::Learning::kNone)
      .value("serving", VoteModel::Learning::kServing)
      .value("training", VoteModel::Learning::kTraining);
  nb::class_<AdaptivePolicy::SharedSize>(module, "SharedSize")
      .def_ro("tokens", &AdaptivePolicy::SharedSize::tokens)
      .def_ro("memory_bytes", &AdaptivePolicy::SharedSize::bytes)
      .def_ro("replies_ever", &AdaptivePolicy::SharedSize::replies_ever);

  nb::class_<AdaptivePolicy, Policy>(module, "AdaptivePolicy")
      .def(nb::new_([](std::shared_ptr<const GlobalCorpus> global, uint32_t cap, double price, bool fitted,
                       std::vector<float> weights, VoteModel::Learning learning) {
             return std::make_shared<AdaptivePolicy>(std::move(global), cap, Pricing{price, fitted},
                                                     VoteModel(std::move(weights), learning));
           }),
           "corpus"_a.none(), "cap"_a, "price"_a, "fitted"_a, "weights"_a, "learning"_a)
      .def(
          "set_traits",
          [](AdaptivePolicy& self, std::vector<uint16_t> traits, std::vector<Token> variants,
             std::vector<uint16_t> words) {
            self.set_traits({std::move(traits), std::move(variants), std::move(words)});
          },
          "traits"_a, "variants"_a, "words"_a, WithoutGil())
      .def_prop_rw(
          "max_price_for_counts", [](AdaptivePolicy& self) { return self.max_price_for_counts.load(); },
          [](AdaptivePolicy& self, float price) { self.max_price_for_counts = price; })
      .def("set_corpus", &AdaptivePolicy::set_global, "corpus"_a.none(), WithoutGil())
      .def("set_weights", &AdaptivePolicy::set_weights, "weights"_a, WithoutGil())
      .def("share", &AdaptivePolicy::share, "max_bytes"_a, WithoutGil())
      .def("add_shared", &AdaptivePolicy::add_shared, "reply"_a, "author"_a = 0, "salt_hash"_a = 0, WithoutGil())
      .def("shared_size", &AdaptivePolicy::shared_size, WithoutGil())
      .def("shared_replies",
           [](AdaptivePolicy& self) {
             auto replies = [&] {
               nb::gil_scoped_release released;
               return self.shared_replies();
             }();
             std::vector<std::pair<nb::bytes, uint64_t>> words;
             for (const auto& [tokens, author, salt_hash] : replies)
               words.emplace_back(nb::bytes(tokens.data(), tokens.size() * sizeof(Token)), salt_hash);
             return words;
           })
      .def("weights", &AdaptivePolicy::weights, WithoutGil());
}

void bind_batch(nb::module_& module) {
  nb::class_<Drafts>(module, "Drafts")
      .def_ro("draft_lens", &Drafts::draft_lens)
      .def_ro("match_lens", &Drafts::match_lens)
      .def_ro("corpora", &Drafts::corpora)
      .def_ro("forms", &Drafts::forms)
      .def_ro("tokens", &Drafts::tokens)
      .def_ro("chances", &Drafts::chances)
      .def_ro("lost_request_ids", &Drafts::lost_request_ids);

  nb::class_<Copy>(module, "Copy")
      .def_ro("index", &Copy::index)
      .def_ro("written", &Copy::written)
      .def_ro("source", &Copy::source)
      .def_ro("copied_len", &Copy::copied_len);
  nb::class_<CopyQueue>(module, "CopyQueue")
      .def(nb::init())
      .def("take", &CopyQueue::take, "timeout_s"_a, WithoutGil())
      .def("wait_until_idle", &CopyQueue::wait_until_idle, "timeout_s"_a, WithoutGil());

  nb::class_<Batch>(module, "Batch")
      .def(
          "__init__",
          [](Batch* self, std::shared_ptr<Policy> policy, std::vector<uint32_t> graph_sizes,
             std::vector<uint32_t> uniform_lens, const std::vector<TimingFields>& timings,
             std::shared_ptr<CopyQueue> copies) {
            Setup setup{std::move(graph_sizes), std::move(uniform_lens)};
            for (const TimingFields& fields : timings) setup.timings.push_back(timing_of(fields));
            new (self) Batch(std::move(policy), std::move(setup), std::move(copies));
          },
          "policy"_a, "graph_sizes"_a = std::vector<uint32_t>{}, "uniform_lens"_a = std::vector<uint32_t>{},
          "timings"_a = std::vector<TimingFields>{}, "copies"_a = nb::none())
      .def(
          "start",
          [](Batch& self, uint32_t request_id, LiveIndex& index, const std::string& role, Tokens prompt, Members member,
             Usage* usage) {
            self.start(request_id, index.shared_from_this(), role, prompt, member,
                       usage ? usage->shared_from_this() : nullptr);
          },
          "request_id"_a, "index"_a, "role"_a, "prompt"_a, "member"_a = 1, "usage"_a = nb::none(), WithoutGil())
      .def(
          "step",
          [](Batch& self, Ints request_ids, Ints offsets, Ints token_counts, Ints verified_lens, Ints max_draft_lens,
             Ints finished, Ints tokens, uint32_t draft_budget, TimingFields timing, uint32_t late_steps,
             Ints proposal_lens, Ints proposals, uint32_t drafter_accepted_tokens, GainFields gain, bool defers) {
            Drafts drafts;
            self.step({request_ids,
                       offsets,
                       token_counts,
                       verified_lens,
                       max_draft_lens,
                       finished,
                       tokens,
                       draft_budget,
                       timing_of(timing),
                       late_steps,
                       proposal_lens,
                       proposals,
                       drafter_accepted_tokens,
                       {gain[0], gain[1], gain[2], gain[3]}},
                      drafts);
            if (!defers) self.run_deferred();
            return drafts;
          },
          nb::kw_only(), "request_ids"_a, "offsets"_a, "token_counts"_a, "verified_lens"_a, "max_draft_lens"_a,
          "finished"_a, "tokens"_a, "draft_budget"_a = 0, "timing"_a = TimingFields{}, "late_steps"_a = 0,
          "proposal_lens"_a = std::vector<uint32_t>{}, "proposals"_a = std::vector<uint32_t>{},
          "drafter_accepted_tokens"_a = 0, "gain"_a = GainFields{}, "defers"_a = false, WithoutGil())
      .def("run_deferred", &Batch::run_deferred, WithoutGil())
      .def("stop_reason", &Batch::stop_reason, WithoutGil())
      .def("usual_price", &Batch::usual_price, WithoutGil())
      .def("request_count", &Batch::request_count, WithoutGil());
}

}  // namespace

NB_MODULE(_native, module) {
  // Daemon threads may still hold native objects at exit, which is no leak.
  nb::set_leak_warnings(false);
  module.attr("MAX_MATCH") = kMaxMatch;
  module.attr("MAX_OCCURRENCES") = kMaxOccurrences;
  module.attr("FIRST_STEP_BOUND_S") = StepCounts::kFirstBoundSeconds;
  module.attr("MIN_SCALE") = Policy::kMinScale;
  module.def("weight_layout", &VoteModel::layout);
  bind_index(module);
  bind_policy(module);
  bind_batch(module);
}
