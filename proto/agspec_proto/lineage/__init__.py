"""Which session a request may join: the rule, and the proofs that it continues a conversation."""
