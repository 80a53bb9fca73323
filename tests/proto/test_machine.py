import pytest

from agspec_proto import settings
from agspec_proto.settings.machine import available_memory


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/", {"memory.max": "1048576"}),
        ("0::/pod/app", {"pod/memory.max": "1048576", "pod/app/memory.max": "max"}),
        ("5:cpu:/\n4:memory:/docker/1f", {"memory/memory.limit_in_bytes": "1048576"}),
    ],
)
def test_a_containers_limit_is_found(folder, groups, limits):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{n}": t for n, t in limits.items()}}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    assert available_memory(folder) == 1 << 20 < available_memory(folder / "no limits")


@pytest.mark.parametrize(("limit", "budget"), [(4 << 30, 2 << 30), (1 << 40, 16 << 30)])
def test_the_default_budget_leaves_half_of_it(monkeypatch, limit, budget):
    monkeypatch.setattr(settings, "available_memory", lambda: limit)
    assert settings.Settings().memory_bytes == budget
