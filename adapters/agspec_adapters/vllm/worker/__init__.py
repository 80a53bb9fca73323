"""What runs inside the V2 runner's worker in both modes: its start-up, the self-check, and the copying of drafts."""
