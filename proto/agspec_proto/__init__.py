"""This package holds the gRPC API (`agspec_proto.v1`, public), and private conventions that both its ends share."""
