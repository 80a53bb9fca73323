import subprocess

import pytest

from harness.scaffolds import environment_of

pytestmark = pytest.mark.scaffolds


@pytest.mark.parametrize("scaffold", ["mini", "aider", "openhands"])
def test_installing_agspec_moved_no_package(scaffold):
    folder = environment_of(scaffold)
    before = set((folder / "pins.txt").read_text().splitlines())
    after = subprocess.run([folder / "bin/pip", "freeze"], capture_output=True, text=True, check=True).stdout
    assert len(before) > 20
    assert "agspec" in after
    assert before - set(after.splitlines()) == set()
