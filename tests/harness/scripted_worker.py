"""A worker that makes the model say the lines of a script, one for each assistant turn."""

import json
from pathlib import Path

from forcing import ForcingWorker


class ScriptedWorker(ForcingWorker):
    def reply(self, request):
        path = (request.sampling_params.extra_args or {}).get("script")
        if not path:
            return []
        script = json.loads(Path(path).read_text())
        return script["replies"][request.prompt_token_ids.count(script["end_token"])]
