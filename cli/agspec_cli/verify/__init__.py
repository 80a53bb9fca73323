"""`agspec verify`. The engine tests use its traffic and its comparison too."""
