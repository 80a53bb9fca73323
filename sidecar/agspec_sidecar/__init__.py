"""The daemon. Private: use `agspec-sidecar` and the gRPC API."""
