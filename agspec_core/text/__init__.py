"""Turns tool output into documents: views, diffs, forms and tokenizers."""
