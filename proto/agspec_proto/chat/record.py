"""Defines a line of the log that the setting `record` writes: a request log like a gateway's, without secrets."""

from typing import Any

from agspec_proto.chat.replies import ReplyReader

FORMAT = "agspec-record"
VERSION = 1
_KEPT = ("model", "messages", "input", "prompt", "system", "instructions", "n", "previous_response_id", "prediction")


def exchange(session: str, role: str, served_model: str, body: dict[str, Any], response: ReplyReader) -> dict[str, Any]:
    """Returns the log's entry for one request and its response. `role` names the agent that made the request.

    `served_model` is the name or path that the server loaded. A request may know the model by another name.
    """
    choices = [
        {
            "index": index,
            "message": {
                "content": reply.text,
                "reasoning": reply.reasoning,
                "tool_calls": list(map(vars, reply.calls)),
            },
        }
        for index, reply in response.replies().items()
    ]
    return {
        "format": FORMAT,
        "version": VERSION,
        "session": session,
        "agspec_role": role,
        "served_model": served_model,
        "request": {key: body[key] for key in _KEPT if key in body},
        "response": {"id": response.id, "choices": choices},
    }
