// Exposes the loop that answers an engine's steps on a plain socket (the lane), from a Batch of its running requests.
#include <nanobind/nanobind.h>

#include "lane.h"

namespace nb = nanobind;
using namespace nb::literals;

NB_MODULE(_lane, module) {
  nb::module_::import_("agspec_core._native");  // This import registers the Batch type.
  module.def("serve", &agspec::serve_lane, "batch"_a, "socket"_a, nb::call_guard<nb::gil_scoped_release>());
}
