"""An OpenHands user's program, with no word of AgSpec: MODEL URL FOLDER [AGENT_SERVER]."""

import sys

from openhands.sdk import LLM, Agent, Conversation, Tool, Workspace
from openhands.sdk.context.condenser import LLMSummarizingCondenser
from openhands.tools.file_editor import FileEditorTool
from openhands.tools.preset.default import register_builtins_agents
from openhands.tools.task import TaskToolSet
from openhands.tools.terminal import TerminalTool

model, url, folder, *server = sys.argv[1:]
llm = LLM(model=model, base_url=url, api_key="none", temperature=0, max_output_tokens=300, usage_id="agent")
register_builtins_agents(enable_browser=False)
tools = [
    Tool(name=FileEditorTool.name),
    Tool(name=TerminalTool.name, params={"terminal_type": "subprocess"}),
    Tool(name=TaskToolSet.name),
]
condenser = LLMSummarizingCondenser(llm=llm.model_copy(update={"usage_id": "condenser"}), max_size=60, keep_first=1)
conversation = Conversation(
    Agent(llm=llm, tools=tools, condenser=condenser),
    visualizer=None,
    **({"workspace": Workspace(host=server[0], working_dir=folder)} if server else {"workspace": folder}),
)
conversation.send_message("Edit big.py.")
conversation.run()
if model.endswith("condensed"):
    conversation.condense()
conversation.close()
