"""`agspec wrap`, and the helper process that follows the working folder."""
