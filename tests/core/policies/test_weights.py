import json

import pytest

from agspec_core.policies import adaptive
from agspec_proto.files.text import FileError


def rewritten(tmp_path, change):
    document = json.loads(adaptive.WEIGHTS_FILE.read_text())
    document["weights"] = change(document["weights"])
    (tmp_path / "weights.json").write_text(json.dumps(document))
    return tmp_path / "weights.json"


def test_weights_are_found_by_their_features_names(tmp_path):
    path = rewritten(tmp_path, lambda blocks: dict(reversed(blocks.items())))
    adaptive.write_weights(path, adaptive.read_weights(path))
    assert path.read_bytes() == adaptive.WEIGHTS_FILE.read_bytes()


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda blocks: {key.replace("column", "row"): value for key, value in blocks.items()}, "candidate.column"),
        (lambda blocks: blocks | {"voter.source_by_len": "0.5"}, "voter.source_by_len"),
        (lambda blocks: blocks | {"voter.new": "0.5"}, "voter.new"),
    ],
)
def test_weights_for_other_features_are_refused(tmp_path, change, name):
    with pytest.raises(FileError, match=name):
        adaptive.read_weights(rewritten(tmp_path, change))
