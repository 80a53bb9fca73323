"""Every place where the plugin replaces one of vLLM's functions.

The docstring of each module gives the reason for its replacements, and then three fields:

    Replaces: the functions, as `module:name`. `make vllm-changes` lists those that a new release has changed.
    Test: a test that fails without the replacements.
    Needless with: the hook that vLLM would have to offer.
"""
