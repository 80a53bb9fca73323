"""Print the table of docs/settings.md."""

from agspec_cli.options import shown_default
from agspec_proto.settings import Settings
from agspec_proto.settings.sources import Reader

print("| Setting | Value | Default | Read by | Meaning |\n| --- | --- | --- | --- | --- |")
for setting in Settings.declared():
    cells = (
        f"`{setting.name}`",
        setting.kind.name.replace("|", ", "),
        shown_default(setting) or ("off" if setting.default is False else "none"),
        ", ".join(name.lower() for name, reader in Reader.__members__.items() if reader & setting.readers),
        setting.meaning,
    )
    print(f"| {' | '.join(cells)} |")
