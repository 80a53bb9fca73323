"""One short, model-written session, spelled in every log format."""

import json

from harness import SOURCE

TASK = "Fix the error message in headers.py."
THOUGHT, ANSWER = "I will read the file.", f"It should be:\n{SOURCE.replace('colon', 'colon 数')}".strip()
COMMAND = "cat headers.py"
ARGUMENTS = json.dumps({"command": COMMAND})
CALL = {"id": "c1", "type": "function", "function": {"name": "bash", "arguments": ARGUMENTS}}
MESSAGES = [
    {"role": "user", "content": TASK},
    {"role": "assistant", "content": THOUGHT, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": SOURCE},
    {"role": "assistant", "content": ANSWER},
]


def parts(text):
    return [{"type": "text", "text": text}]


def workload(answer=ANSWER, name="one", role="main", model="some/model"):
    first = {"new_input": [{"kind": "user", "text": TASK}], "output": THOUGHT, "tool_calls": [CALL["function"]]}
    second = {"agent": role, "new_input": [{"kind": "tool", "text": SOURCE}], "output": answer}
    return {
        "id": name,
        "model": model,
        "calls": [first | {"context": "fresh"}, second],
        "files": [{"before_call": 1, "path": "headers.py", "text": SOURCE}],
    }


def exchange(count):
    return {"request": {"messages": MESSAGES[:count]}, "response": {"choices": [{"message": MESSAGES[count]}]}}


OPENHANDS = [
    {"kind": "MessageEvent", "source": "user", "llm_message": {"role": "user", "content": parts(TASK)}},
    {"kind": "ConversationStateUpdateEvent", "source": "environment", "key": "status", "value": "running"},
    {
        "kind": "ActionEvent",
        "source": "agent",
        "thought": parts(THOUGHT),
        "tool_call_id": "c1",
        "tool_call": CALL["function"],
    },
    {
        "kind": "ObservationEvent",
        "source": "environment",
        "tool_call_id": "c1",
        "observation": {"content": parts(SOURCE)},
    },
    {"kind": "MessageEvent", "source": "agent", "llm_message": {"role": "assistant", "content": parts(ANSWER)}},
]
ATIF_STEPS = [
    {"source": "user", "message": TASK},
    {"source": "agent", "message": THOUGHT, "metrics": {"completion_tokens": 9}},
    {
        "source": "agent",
        "message": "Executed bash c1",
        "tool_calls": [{"tool_call_id": "c1", "function_name": "bash", "arguments": {"command": COMMAND}}],
        "observation": {"results": [{"source_call_id": "c1", "content": f"{SOURCE}\n\n[stdout]\n{SOURCE}"}]},
    },
    {"source": "agent", "message": ANSWER, "metrics": {"completion_tokens": 9}},
]

ID = "toolu_01AbCdEfGh2JkLmNoP"
BLOCKS = [
    {"type": "thinking", "thinking": THOUGHT},
    {"type": "tool_use", "id": ID, "name": "bash", "input": {"command": COMMAND}},
]
ANTHROPIC = [
    MESSAGES[0],
    {"role": "assistant", "content": BLOCKS},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": ID, "content": SOURCE}]},
    MESSAGES[3],
]
CLAUDE_CODE = [
    {"type": "summary", "leafUuid": "0"},
    *(
        {"type": message["role"], "sessionId": "s", "uuid": str(number), "message": message}
        for number, message in enumerate(
            [
                ANTHROPIC[0],
                *({"role": "assistant", "id": "m1", "content": [block]} for block in BLOCKS),
                *ANTHROPIC[2:],
                {"role": "assistant", "model": "<synthetic>", "content": "No response requested."},
            ]
        )
    ),
]
ITEMS = [
    {"type": "message", **MESSAGES[0]},
    {"type": "reasoning", "summary": parts(THOUGHT)},
    {"type": "function_call", "call_id": "c1", **CALL["function"]},
    {"type": "function_call_output", "call_id": "c1", "output": SOURCE},
    {"type": "message", **MESSAGES[3]},
]
TOOL_PART = {"type": "tool", "tool": "bash", "callID": "c1", "state": {"input": {"command": COMMAND}, "output": SOURCE}}
OPENCODE = [
    {"info": {"role": "user"}, "parts": parts(TASK)},
    {"info": {"role": "assistant"}, "parts": [*parts(THOUGHT), TOOL_PART, {"type": "step-finish"}, *parts(ANSWER)]},
]
OPENHANDS_0 = [
    {"source": "user", "action": "message", "args": {"content": TASK}},
    {"source": "environment", "observation": "agent_state_changed", "content": ""},
    {"source": "agent", "action": "run", "tool_call_metadata": {"model_response": exchange(1)["response"]}},
    {"source": "agent", "observation": "run", "content": SOURCE, "tool_call_metadata": {"tool_call_id": "c1"}},
    {"source": "agent", "action": "message", "args": {"content": ANSWER}},
]
PI = [
    {"type": "session", "version": 3, "id": "s", "cwd": "/"},
    {"type": "thinking_level_change", "thinkingLevel": "low"},
    *(
        {"type": "message", "message": message}
        for message in (
            MESSAGES[0],
            {"role": "assistant", "content": [], "stopReason": "aborted"},
            {
                "role": "assistant",
                "content": [
                    BLOCKS[0],
                    {"type": "toolCall", "id": ID, "name": "bash", "arguments": {"command": COMMAND}},
                ],
            },
            {"role": "toolResult", "toolCallId": ID, "content": parts(SOURCE), "isError": False},
            MESSAGES[3],
        )
    ),
]
FUNCTION_CALL = {"id": "c1", "name": "bash", "args": {"command": COMMAND}}
FUNCTION_RESPONSE = [{"functionResponse": {"id": "c1", "name": "bash", "response": {"output": SOURCE}}}]
CONTENTS = [
    {"role": "user", "parts": [{"text": TASK}, {"inlineData": {"mimeType": "image/png", "data": "AAAA"}}]},
    {
        "role": "model",
        "parts": [{"text": THOUGHT, "thought": True}, {"thoughtSignature": "x", "functionCall": FUNCTION_CALL}],
    },
    {"role": "user", "parts": FUNCTION_RESPONSE},
    {"role": "model", "parts": [{"text": ANSWER}]},
]
GEMINI_HEADER = {"sessionId": "s", "projectHash": "p"}
GEMINI_REPLY = {"id": "2", "type": "gemini", "model": "m", "content": "", "thoughts": [{"description": THOUGHT}]}
GEMINI = [
    {"id": "0", "type": "info", "content": "Signed in."},
    {"id": "1", "type": "user", "content": TASK},
    GEMINI_REPLY | {"toolCalls": [FUNCTION_CALL | {"result": FUNCTION_RESPONSE}]},
    {"id": "4", "type": "gemini", "model": "m", "content": ANSWER},
]
GEMINI_LINES = [
    GEMINI_HEADER,
    *GEMINI[:2],
    GEMINI_REPLY,
    {"$set": {"lastUpdated": "now"}},
    GEMINI[2],
    {"id": "3", "type": "user", "content": FUNCTION_RESPONSE},
    GEMINI[3],
    {"$rewindTo": "4"},
]
QWEN_CODE = [
    {"type": kind, "sessionId": "s", "uuid": uuid, "message": message}
    for kind, uuid, message in (
        ("user", "1", CONTENTS[0]),
        ("system", "2", None),
        *(("assistant", "3", {"role": "model", "parts": [part]}) for part in CONTENTS[1]["parts"]),
        ("tool_result", "4", CONTENTS[2]),
        ("assistant", "5", CONTENTS[3]),
    )
]
GEN_AI = [
    {"role": "user", "parts": [{"type": "text", "content": TASK}, {"type": "blob", "content": "AAAA"}]},
    {
        "role": "assistant",
        "parts": [
            {"type": "reasoning", "content": THOUGHT},
            {"type": "tool_call", "id": "c1", "name": "bash", "arguments": {"command": COMMAND}},
        ],
    },
    {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c1", "response": SOURCE}]},
    {"role": "assistant", "parts": [{"type": "text", "content": ANSWER}]},
]


def span(count, operation="chat"):
    """As an SDK's console writes it."""
    messages = {"gen_ai.input.messages": GEN_AI[:count], "gen_ai.output.messages": [GEN_AI[count]]}
    attributes = {"gen_ai.operation.name": operation} | {key: json.dumps(each) for key, each in messages.items()}
    return {"context": {"span_id": f"{operation}{count}"}, "start_time": f"2026-01-0{count}", "attributes": attributes}


def otlp(count, attributes):
    pairs = [{"key": key, "value": {"stringValue": value}} for key, value in attributes.items()]
    one = {"traceId": "t", "spanId": str(count), "startTimeUnixNano": str(8 + count), "attributes": pairs}
    return {"resourceSpans": [{"scopeSpans": [{"spans": [one]}]}]}


def numbered(value, prefix):
    if isinstance(value, str):
        return {prefix: value}
    items = enumerate(value) if isinstance(value, list) else value.get("function", value).items()
    return {name: text for key, item in items for name, text in numbered(item, f"{prefix}.{key}").items()}


def generation(count, **more):
    texts = {"input": json.dumps(MESSAGES[:count]), "output": MESSAGES[count] if count == 1 else ANSWER}
    return {"id": str(count), "traceId": "t", "type": "GENERATION", "startTime": f"2026-01-0{count}"} | texts | more


VERL_OUTPUT = (
    f'{THOUGHT}\n<tool_call>\n{{"name": "bash", "arguments": {ARGUMENTS}}}\n</tool_call>\n'
    f"user\n<tool_response>\n{SOURCE}\n</tool_response>\nassistant\n{ANSWER}"
)
SPEAKERS = {"user": "human", "assistant": "gpt", "tool": "observation"}

# Each is a file's top-level JSON values.
FORMATS = {
    "workload": [workload()],
    "message list": [MESSAGES],
    "message lines": MESSAGES,
    "conversation": [{"messages": MESSAGES}],
    "request log": [exchange(1), exchange(3)],
    "mini-swe-agent 2": [{"trajectory_format": "mini-swe-agent-1.1", "messages": [*MESSAGES, {"role": "exit"}]}],
    "swe-agent": [
        {"history": [*MESSAGES[:2], {"role": "tool", "tool_call_ids": ["c1"], "content": SOURCE}, MESSAGES[3]]}
    ],
    "atif": [{"schema_version": "ATIF-v1.2", "steps": ATIF_STEPS}],
    "swe-agent, unfinished retries": [{"attempts": [{"history": MESSAGES}]}],
    "swe-agent, finished retries": [{"attempts": [{"history": MESSAGES}], "history": MESSAGES}],
    "claude code": CLAUDE_CODE,
    "cline": [ANTHROPIC],
    "codex": [{"type": "event_msg", "payload": {}}, *({"type": "response_item", "payload": item} for item in ITEMS)],
    "opencode": [{"info": {"id": "s"}, "messages": OPENCODE}],
    "openhands 0.x": [OPENHANDS_0],
    "mini's responses": [{"messages": [MESSAGES[0], {"object": "response", "output": ITEMS[1:3]}, *ITEMS[3:]]}],
    "sharegpt": [
        {
            "conversations": [
                {"from": SPEAKERS[m["role"]], "value": m["content"], "tool_calls": m.get("tool_calls")}
                for m in MESSAGES
            ]
        }
    ],
    "messages as text": [{"messages": json.dumps(MESSAGES)}],
    "requests alone": [{"messages": MESSAGES[:count]} for count in (1, 3, 3, 4)],
    "gateway": [
        {"request": {"body": json.dumps({"messages": ANTHROPIC[:count]})}, "response": {"body": body}}
        for count, body in ((1, {"error": "busy"}), (1, ANTHROPIC[1]), (3, ANTHROPIC[3]))
    ],
    "pi": PI,
    "gemini cli": [GEMINI_HEADER | {"messages": GEMINI}],
    "gemini cli's lines": GEMINI_LINES,
    "gemini's contents": [CONTENTS],
    "qwen code": QWEN_CODE,
    "genai messages": [{"messages": GEN_AI}],
    "console spans": [span(3, "responses"), span(1), span(3, "invoke_agent")],
    "otlp": [otlp(count, span(count)["attributes"]) for count in (3, 1, 1)],
    "otlp, numbered": [
        otlp(n, numbered(MESSAGES[:n], "gen_ai.prompt") | numbered([MESSAGES[n]], "gen_ai.completion")) for n in (1, 3)
    ],
    "langfuse trace": [
        {
            "trace": {"id": "t", "observations": [generation(1, input=None, output=None)]},
            "observations": [generation(3), generation(1), generation(1, id="inner", parentObservationId="1")],
        }
    ],
    "langfuse rows": [generation(3, type="SPAN", id="s"), generation(3), generation(1)],
    "verl": [{"input": TASK, "output": VERL_OUTPUT, "gts": None, "score": 1.0, "step": 3}],
    "openhands events": OPENHANDS,
    "openhands run": [{"instance_id": "one", "history": OPENHANDS}],
}


def write(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding="utf-8")
    return path
