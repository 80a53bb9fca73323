"""Inside the V2 runner's worker, in both modes: graphs, the model drafter, seeds, and the self-check."""
