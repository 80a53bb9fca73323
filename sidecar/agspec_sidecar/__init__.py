"""The sidecar daemon. This package is private: use `agspec-sidecar` and the gRPC API."""
