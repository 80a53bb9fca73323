"""A worker that makes the model say the lines of a script, one for each assistant turn."""

import json
import os
from pathlib import Path

from agspec_adapters.vllm.bench.forcing_v1_runner import ForcingWorker


class ScriptedWorker(ForcingWorker):
    def reply(self, request):
        path = Path(os.environ["AGSPEC_TEST_SCRIPT"])
        if not path.exists():
            return []
        script = json.loads(path.read_text())
        turn = request.prompt_token_ids.count(script["end_token"])
        return script["replies"][turn] if turn < len(script["replies"]) else []
