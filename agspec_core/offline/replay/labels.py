"""Names the drafting methods, or policies, that can be compared by replaying an agent's logs."""

DEFAULT_POLICY = "adaptive"
LABELS = {
    "adaptive": "AgSpec, the learned policy",
    "paper": "AgSpec, the published method",
    "pld": "prompt lookup",
    "suffix-decoding": "arctic-inference, vLLM's defaults",
    "suffix-decoding-tuned": "arctic-inference, the best of six settings on these logs",
    "rest": "re-implementation of REST's rules",
    "sam-decoding": "re-implementation of SAM-Decoding's rules",
    "fastcoder": "re-implementation of FastCoder's rules",
}
