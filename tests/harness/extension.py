"""Name `Extension` as an engine's `worker_extension_cls`, so that each worker imports what the tests need there."""

import os

import harness.random_weights  # noqa: F401

if "AGSPEC_TEST_STEPS" in os.environ:
    from harness.steps import record

    record()
if "AGSPEC_TEST_FAULT" in os.environ:
    from harness.planted import FAULTS

    FAULTS[os.environ["AGSPEC_TEST_FAULT"]]()


class Extension:
    pass
